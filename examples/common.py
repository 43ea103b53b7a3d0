"""What the examples share: their command line, the digits, and pictures."""

import argparse
from pathlib import Path

import numpy as np
import sklearn.datasets
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split

Rows = tuple[np.ndarray, np.ndarray]


def command_line(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=_folder, default=f"runs/{name}", metavar="DIR")
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    return parser


def _folder(text: str) -> Path:
    Path(text).mkdir(parents=True, exist_ok=True)
    return Path(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def digits() -> tuple[Rows, Rows]:
    """scikit-learn's digits as 8x8x1 images from 0 to 1: 1,477 to train on, 320 to validate."""
    bunch = sklearn.datasets.load_digits()
    images, labels = bunch.images[..., None].astype("float32") / 16, bunch.target.astype("int32")
    x, x_val, y, y_val = train_test_split(images, labels, test_size=320, random_state=0)
    return (x, y), (x_val, y_val)


def picture_grid(images: np.ndarray, titles: list[str], columns: int) -> Figure:
    rows = -(-len(images) // columns)
    figure = Figure(figsize=(columns, rows * 1.2), layout="constrained")
    for number, (image, title) in enumerate(zip(images, titles, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(image.squeeze().clip(0, 1), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, fontsize=8)
        axes.set(xticks=[], yticks=[])
    return figure


def picture_of_curves(curves: dict[str, tuple[list[int], list[float]]], unit: str) -> Figure:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=unit)
    for name, points in curves.items():
        axes.plot(*points, marker=".", label=name)
    axes.legend()
    return figure


def save_result(figure: Figure, folder: Path, headline: str) -> None:
    figure.suptitle(headline, fontsize=10)
    figure.savefig(folder / "result.png")
    print(f"{headline}. Picture: {folder / 'result.png'}")
