"""Finds the layers and variables that patterns stand for."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._places import network_of, numbered

Pattern: TypeAlias = str | re.Pattern[str] | keras.Layer | type[keras.Layer] | keras.Variable
Patterns: TypeAlias = Pattern | Sequence["Patterns"]
# `Layers` maps paths to layers. A shared layer has several paths.
Layers: TypeAlias = dict[str, keras.Layer]

# This matches a star after a plain character, as in `conv1*`.
_GLOB_STAR = re.compile(r"(?<!\\)([\w/])\*")


@dataclasses.dataclass
class Match:
    """Whole layers, and variables that are named one by one. Both go by their paths."""

    layers: Layers = dataclasses.field(default_factory=dict)
    variables: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)

    @classmethod
    def union(cls, matches: Iterable["Match"]) -> "Match":
        joined = cls()
        for each in matches:
            joined.layers.update(each.layers)
            joined.variables.update(each.variables)
        return joined

    def covers(self, other: "Match") -> bool:
        return other.layer_ids() <= self.layer_ids() and other.variable_ids() <= self.variable_ids()

    def layer_ids(self) -> set[int]:
        return set(map(id, self.layers.values()))

    def variable_ids(self) -> set[int]:
        """Returns the `id`s of the matched variables, and of the matched layers' variables."""
        return set(map(id, [*variables_in(self.layers).values(), *self.variables.values()]))


def variables_in(layers: Layers) -> dict[str, keras.Variable]:
    """Returns, by path, the layers' variables that were made to be trained."""
    own = ((path, _keras.own_trainable_weights(layer)) for path, layer in layers.items())
    return numbered((f"{path}/{each.name}", each) for path, variables in own for each in variables)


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

    root = network_of(model)  # A wrapper's own level is no part of the paths.
    visit(root, "", {id(root)})
    has_own = not paths or _keras.own_trainable_weights(root)
    return {**paths, root.name: root} if has_own and root.name not in paths else paths


def matches(name: str, patterns: Patterns, layers: Layers) -> dict[str, Match]:
    """What each pattern selects. `name` is the argument that they came in."""
    found: dict[str, Match] = {}
    for pattern in as_list(name, patterns):
        text = text_of(pattern)
        found[text] = Match.union([found.get(text, Match()), _select(name, pattern, layers)])
    return found


def groups(name: str, patterns: Patterns, layers: Layers) -> dict[str, str]:
    """For each layer that matches, in their order, a name that all in its group have."""
    listed = as_list(name, patterns)
    for pattern in listed:
        if not _select(name, pattern, layers).layers:
            raise ValueError(f"`{name}` must match layers, not variables. Received: {pattern!r}")
    found: dict[str, str] = {}
    for path, layer in layers.items():
        texts = (_matched_text(pattern, path, layer) for pattern in listed)
        if group := found.get(path.rpartition("/")[0]) or next(filter(None, texts), None):
            found[path] = group
    return found


def text_of(pattern: Pattern) -> str:
    if isinstance(pattern, str | re.Pattern):
        return pattern if isinstance(pattern, str) else pattern.pattern
    if isinstance(pattern, keras.Variable):
        return pattern.path
    return pattern.__name__ if isinstance(pattern, type) else pattern.name


def as_list(name: str, patterns: Patterns) -> list[Pattern]:
    if isinstance(patterns, list | tuple):
        return [each for item in patterns for each in as_list(name, item)]
    is_class = isinstance(patterns, type) and issubclass(patterns, keras.Layer)
    if not (is_class or isinstance(patterns, str | re.Pattern | keras.Layer | keras.Variable)):
        raise TypeError(
            f"`{name}` must be a regex, a layer, a class of layers, a variable, or a list of "
            f"them. Received: {patterns!r}"
        )
    return [patterns]


def _select(name: str, pattern: Pattern, layers: Layers) -> Match:
    """The layers that match, with all in them. A regex that matches none may name variables."""
    text, found = text_of(pattern), Match()
    if isinstance(pattern, str | re.Pattern):
        pattern = _compile(name, pattern, text, layers)
    for path, layer in layers.items():
        if path.rpartition("/")[0] in found.layers or _matched_text(pattern, path, layer):
            found.layers[path] = layer
    unmatched = [
        each
        for each in (_alternatives(pattern) if isinstance(pattern, re.Pattern) else ())
        if not any(_matched_text(each, path, layer) for path, layer in layers.items())
    ]
    for path, variable in variables_in(layers).items():
        if variable is pattern or any(_names_variable(each, path) for each in unmatched):
            found.variables[path] = variable
    if found.layers or found.variables or isinstance(pattern, keras.layers.InputLayer):
        return found
    if isinstance(pattern, re.Pattern):
        fault = (
            f"The pattern '{text}' in `{name}` matches no layer's name or path from its start, "
            "and no variable's."
        )
    else:
        kind = "layer of the class" if isinstance(pattern, type) else "such part as"
        fault = f"The model has no {kind} '{text}', which is in `{name}`."
    hint = " Layers that are made in `build` exist only once the model is built."
    is_unbuilt = not all(layer.built for layer in layers.values())
    raise ValueError(f"{fault} {_nearest(text, layers)}{hint * is_unbuilt}")


def _matched_text(pattern: Pattern, path: str, layer: keras.Layer) -> str | None:
    """Returns the text that a pattern matches for a layer, or None.

    The text begins with the path of the layer's container, and ends where the match does.
    """
    if isinstance(pattern, type):
        return path if isinstance(layer, pattern) else None
    if not isinstance(pattern, str | re.Pattern):
        return path if layer is pattern else None
    if found := re.match(pattern, layer.name):
        return f"/{path.rpartition('/')[0]}/{found[0]}"
    found = re.match(pattern, path)
    return f"/{found[0]}" if found else None


def _alternatives(pattern: re.Pattern[str]) -> list[re.Pattern[str]]:
    """The sides of each outermost `|`. A part that doesn't compile has a group cut in two."""
    found, start = [], ""
    for part in pattern.pattern.split("|"):
        try:
            found.append(re.compile(start + part, pattern.flags))
            start = ""
        except (re.error, OverflowError):
            start += f"{part}|"
    return [each for each in found if each.pattern]


def _names_variable(pattern: re.Pattern[str], path: str) -> bool:
    """Whether a pattern matches a variable's name, its `layer/name`, or its whole path."""
    parts = path.split("/")
    names = parts[-1], "/".join(parts[-2:]), path
    return any(map(pattern.match, names))


def _nearest(pattern: str, layers: Layers) -> str:
    names = list(dict.fromkeys([*(layer.name for layer in layers.values()), *layers]))
    text = re.sub(r"[^\w/-]", "", pattern)
    containing = [name for name in names if text and text.lower() in name.lower()]
    close = difflib.get_close_matches(text, names, cutoff=0) if text else names
    return f"The nearest are: {', '.join(list(dict.fromkeys(containing[:3] + close))[:5])}."


def _compile(
    name: str, pattern: str | re.Pattern[str], text: str, layers: Layers
) -> re.Pattern[str]:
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
