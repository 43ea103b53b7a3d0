"""Names for layers and variables that say where they are in a model.

Keras's own paths won't do: they hold automatic names, which change when a notebook cell runs twice.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import keras

from kerasx import _keras
from kerasx._model._named_optimizers import members_of

T = TypeVar("T")


def readable(place: str) -> str:
    """Returns a place as messages name it, such as `Dense#1/kernel`."""
    return re.sub(r"(?<![^/])([A-Z]\w*)(?=/|$)", r"\1#1", place) or "model"


def layer_places(root: keras.Layer) -> dict[str, keras.Layer]:
    """Each layer once, parents first. The root's place is empty."""
    places: dict[str, keras.Layer] = {}
    seen: set[int] = set()

    def visit(place: str, layer: keras.Layer) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        places[place] = layer
        for label, child in children(layer).items():
            visit(join(place, label), child)

    visit("", root)
    return places


def variable_places(layers: Mapping[str, keras.Layer]) -> dict[str, keras.Variable]:
    """The weights and seed generators of `layers`, each once."""
    places: dict[int, tuple[str, keras.Variable]] = {}
    for place, layer in layers.items():
        for label, variable in numbered(_labelled_variables(layer)).items():
            places.setdefault(id(variable), (join(place, label), variable))
    return dict(places.values())


def optimizer_places(layers: Mapping[str, keras.Layer]) -> dict[str, keras.Optimizer]:
    """The compiled optimizer, and those that a model with its own step keeps in attributes."""
    places: dict[int, tuple[str, keras.Optimizer]] = {}
    for place, layer in layers.items():
        if isinstance(layer, keras.Model):
            for label, optimizer in attributes(layer, keras.Optimizer):
                for name, member in members_of(optimizer).items():
                    own = label if name is None else f"{label}[{name}]"
                    places.setdefault(id(member), (join(place, own), member))
    return dict(places.values())


def optimizer_variable_places(
    optimizer: keras.Optimizer, variables: Mapping[str, keras.Variable]
) -> dict[str, keras.Variable]:
    """An optimizer's variables. A slot is named for its variable's place in `variables`."""
    place_of = {id(variable): place for place, variable in variables.items()}
    targets = _keras.optimized_variables(optimizer)
    slot_labels = {}
    for attribute, slots in _keras.slots_by_kind(optimizer).items():
        for slot, target in zip(slots, targets, strict=True):
            if slot is not None and id(target) in place_of:
                prefix = target.path.replace("/", "_") + "_"
                named = slot.name.startswith(prefix)
                kind = slot.name.removeprefix(prefix) if named else attribute.lstrip("_")
                slot_labels[id(slot)] = f"{place_of[id(target)]}/{kind}"
    places = numbered(
        (slot_labels.get(id(each)) or _without_counter(each.name), each)
        for each in _keras.own_optimizer_variables(optimizer)
    )
    for index, inner in enumerate(_keras.inner_optimizers(optimizer)):
        for place, variable in optimizer_variable_places(inner, variables).items():
            places[f"inner_{index}/{place}"] = variable
    return places


def network_of(model: keras.Layer) -> keras.Layer:
    """The network in a wrapper such as `Supervised`. Any other model is its own."""
    return getattr(model, getattr(model, "wrapped_place", ""), model)


def is_singled_out(variable: keras.Variable) -> bool:
    """Whether kerasx, and not the script, has frozen the variable within a layer that trains."""
    return getattr(variable, "_kerasx_is_singled_out", False) and not variable.trainable


def set_singled_out(variable: keras.Variable, is_so: bool) -> None:
    variable._kerasx_is_singled_out = is_so


def join(place: str, label: str) -> str:
    return f"{place}/{label}" if place else label


def numbered(labelled: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Makes labels unique: the second `Dense` is `Dense#2`."""
    counts: collections.Counter[str] = collections.Counter()
    unique = {}
    for label, value in labelled:
        counts[label] += 1
        unique[label if counts[label] == 1 else f"{label}#{counts[label]}"] = value
    return unique


def children(layer: keras.Layer) -> dict[str, keras.Layer]:
    layers = _keras.sublayers(layer)
    held = {} if _keras.is_graph(layer) or not layers else _labels(layer, keras.Layer)
    labelled = numbered((held.get(id(each), type(each).__name__), each) for each in layers)
    # Labels are sorted so that a shared layer's place doesn't depend on the order of assignments.
    return dict(sorted(labelled.items())) if held else labelled


def _labelled_variables(layer: keras.Layer) -> Iterator[tuple[str, keras.Variable]]:
    # The labels are looked up once, and only if a variable has no name.
    held: dict[int, str] | None = None
    for variable in _keras.own_variables(layer):
        if _without_counter(variable.name) == "variable":
            held = _labels(layer, keras.Variable) if held is None else held
            yield held.get(id(variable), "variable"), variable
        else:
            yield variable.name.removeprefix(f"{layer.name}_"), variable


def _without_counter(name: str) -> str:
    return re.sub(r"^variable_\d+$", "variable", name)


def _labels(owner: object, kind: type) -> dict[int, str]:
    return {id(value): label for label, value in reversed(list(attributes(owner, kind)))}


def attributes(owner: object, kind: type) -> Iterator[tuple[str, Any]]:
    """Values of a kind in the owner's attributes, also in containers. Public ones come first."""
    # PyTorch moves a module's children out of its `__dict__`.
    held = {**vars(owner), **vars(owner).get("_modules", {})}
    names = (name for name, value in held.items() if isinstance(value, kind) or name[0] != "_")
    for name in sorted(names, key=lambda name: (name.startswith("_"), name)):
        yield from _find(name.lstrip("_"), held[name], kind)


def _find(label: str, value: object, kind: type) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kind):
        yield label, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find(f"{label}[{key}]", item, kind)
