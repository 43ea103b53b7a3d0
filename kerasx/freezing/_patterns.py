"""Finds the layers that patterns stand for."""

import difflib
import re
from collections.abc import Sequence
from typing import TypeAlias

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._places import network_of

Pattern: TypeAlias = str | re.Pattern[str]
Patterns: TypeAlias = Pattern | Sequence[Pattern]
# By path. A shared layer has several.
Layers: TypeAlias = dict[str, keras.Layer]

# A star after a plain character, as in `conv1*`.
_GLOB_STAR = re.compile(r"(?<!\\)([\w/])\*")


def layer_paths(model: keras.Layer) -> Layers:
    """Every layer below the model, parents first. The model counts if it has weights of its own."""
    paths: Layers = {}

    def visit(layer: keras.Layer, prefix: str, ancestors: set[int]) -> None:
        for child in _keras.sublayers(layer):
            if id(child) not in ancestors and not isinstance(child, keras.layers.InputLayer):
                path = prefix + child.name
                while path in paths:  # A subclassed model may give two layers one name.
                    path += "'"
                paths[path] = child
                visit(child, f"{path}/", ancestors | {id(child)})

    # A wrapper's own level is no part of the paths.
    root = network_of(model)
    visit(root, "", {id(root)})
    has_own = not paths or _keras.own_trainable_weights(root)
    return {**paths, root.name: root} if has_own and root.name not in paths else paths


def matches(name: str, patterns: Patterns, layers: Layers) -> dict[str, Layers]:
    """What each pattern selects. `name` is the argument that they came in."""
    found = {}
    for pattern in as_list(name, patterns):
        text = text_of(pattern)
        found[text] = _select(name, _compile(name, pattern, text, layers), layers)
    return found


def text_of(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else pattern.pattern


def as_list(name: str, patterns: Patterns) -> list[Pattern]:
    listed = [patterns] if isinstance(patterns, str | re.Pattern) else patterns
    if not isinstance(listed, list | tuple) or not all(
        isinstance(p, str | re.Pattern) for p in listed
    ):
        raise TypeError(f"`{name}` must be a regex or a list of them. Received: {patterns!r}")
    return list(listed)


def _select(name: str, pattern: re.Pattern[str], layers: Layers) -> Layers:
    """The layers that match, and all that is in them."""
    chosen: Layers = {}
    for path, layer in layers.items():
        if path.rpartition("/")[0] in chosen or pattern.match(layer.name) or pattern.match(path):
            chosen[path] = layer
    if not chosen:
        unbuilt = not all(layer.built for layer in layers.values())
        raise ValueError(
            f"The pattern '{pattern.pattern}' in `{name}` matches no layer's name or path from its "
            f"start. {_nearest(pattern.pattern, layers)}"
            + " Layers that are made in `build` exist only once the model is built."
            * unbuilt
        )
    return chosen


def _nearest(pattern: str, layers: Layers) -> str:
    names = list(dict.fromkeys([*(layer.name for layer in layers.values()), *layers]))
    text = re.sub(r"[^\w/-]", "", pattern)
    containing = [name for name in names if text and text.lower() in name.lower()]
    close = difflib.get_close_matches(text, names, cutoff=0) if text else names
    return f"The nearest are: {', '.join(list(dict.fromkeys(containing[:3] + close))[:5])}."


def _compile(name: str, pattern: Pattern, text: str, layers: Layers) -> re.Pattern[str]:
    try:
        if not text.strip():
            raise re.error("it is empty; for all layers, write '.*'")
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"The pattern '{text}' in `{name}` is no valid regex: {error}. {_nearest(text, layers)}"
        ) from None
    if _GLOB_STAR.search(text):
        meant = _GLOB_STAR.sub(r"\1.*", text).removesuffix(".*")
        warn(
            f"The pattern '{text}' looks like a glob, but is a regex, in which `*` makes the "
            f"character before it optional. Did you mean '{meant}'?"
        )
    return compiled
