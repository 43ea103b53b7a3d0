"""Letters and digits, rendered in the 16 faces of DejaVu and STIX that matplotlib ships."""

import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

SIZE = 32
_STYLES = {
    "DejaVuSans": ("", "-Bold", "-Oblique", "-BoldOblique"),
    "DejaVuSansMono": ("", "-Bold", "-Oblique", "-BoldOblique"),
    "DejaVuSerif": ("", "-Bold", "-Italic", "-BoldItalic"),
    "STIXGeneral": ("", "Bol", "Italic", "BolIta"),
}


def load(most: int | None = None) -> tuple[list[str], np.ndarray]:
    """Characters, and their images by character and face. Of those with one bitmap, the first."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = [str(folder / f"{n}{style}.ttf") for n, styles in _STYLES.items() for style in styles]
    codes = set.intersection(*(set(FT2Font(file).get_charmap()) for file in files))
    letters = [c for c in map(chr, sorted(codes)) if unicodedata.category(c) in ("Lu", "Ll", "Nd")]
    fonts = [ImageFont.truetype(file, 22) for file in files]
    distinct: dict[bytes, str] = {}
    for letter in letters[:most]:
        distinct.setdefault(_render(letter, fonts[0]).tobytes(), letter)
    images = [[_render(letter, font) for font in fonts] for letter in distinct.values()]
    return list(distinct.values()), np.array(images, "float32")[..., None] / 255


def _render(letter: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    image = Image.new("L", (SIZE, SIZE))
    left, top, right, bottom = font.getbbox(letter)
    corner = (SIZE - left - right) // 2, (SIZE - top - bottom) // 2
    ImageDraw.Draw(image).text(corner, letter, fill=255, font=font)
    return np.asarray(image)
