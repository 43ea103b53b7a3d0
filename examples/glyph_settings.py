"""Reads and checks the INI file of `glyph_triplets.py`."""

import configparser
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Settings = dict[str, dict[str, Any]]
Parser = Callable[[str], Any]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number above 0")
    return int(text)


def _size(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError("a number above 0, such as 0.5")


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"a regex ({error})") from None


def _loss(text: str) -> str:
    if (name := re.sub(r"[-_ ]", "", text.lower())) not in ("semihard", "hard"):
        raise ValueError("semihard or hard")
    return name


def _list_of(parse: Parser) -> Parser:
    def parse_list(text: str) -> list[Any]:
        items = re.split(r"[,\n](?!\d*})", text)  # Not at the comma of a regex's `{1,3}`.
        return [parse(item.strip().strip("\"'")) for item in items if item.strip()]

    return parse_list


_KEYS: dict[str, dict[str, Parser]] = {
    "data": {"unseen_classes": _count},
    "classifier": {
        "batch_size": _count,
        "learning_rates": _list_of(_size),
        "boundaries": _list_of(_count),
        "max_step": _count,
    },
    "triplet": {
        "frozen": _list_of(_regex),
        "loss": _loss,
        "margin": _size,
        "learning_rate": _size,
        "cycles": _count,
        "classes_per_cycle": _count,
        "epochs_per_cycle": _count,
        "save_every_cycles": _count,
    },
}


def read(path: Path) -> Settings:
    """Raises a ValueError that names the section and the key of anything wrong."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        text = path.read_text("utf-8-sig")
        # An indented key would be taken for more of the value above it.
        parser.read_string(re.sub(r"(?m)^[ \t]+(?=\[.*\]\s*$|\w+\s*[=:])", "", text), str(path))
    except UnicodeDecodeError:
        raise ValueError("it must be saved as UTF-8") from None
    except (OSError, configparser.Error) as error:
        raise ValueError(error) from None
    given = {name.strip().lower(): dict(parser[name]) for name in parser.sections()}
    for section, values in given.items():
        for key in values.keys() - _KEYS.get(section, {}).keys():
            raise ValueError(f"[{section}] {key} is no setting")
    settings = {
        section: {key: _value(given, section, key) for key in keys}
        for section, keys in _KEYS.items()
    }
    rates, boundaries = (settings["classifier"][key] for key in ("learning_rates", "boundaries"))
    if len(rates) != len(boundaries) + 1 or boundaries != sorted(set(boundaries)):
        raise ValueError(
            f"[classifier] boundaries must rise, and be one fewer than the {len(rates)} "
            f"learning_rates, not {boundaries}"
        )
    return settings


def _value(given: dict[str, dict[str, str]], section: str, key: str) -> Any:
    if key not in given.get(section, {}):
        raise ValueError(f"[{section}] {key} is missing")
    text = given[section][key]
    try:
        return _KEYS[section][key](text.rstrip(", ").strip("\"'"))
    except ValueError as rule:
        raise ValueError(f"[{section}] {key} must be {rule}, not {text!r}") from None
