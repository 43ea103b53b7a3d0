"""Finds the layers that may have changed places between Keras 2 and Keras 3.

A checkpoint has a model's layers in order, but not how they were wired. The order of parallel
branches depends on how many operations each has, which differs between the two versions.
"""

import collections
import itertools

import keras

from kerasx._keras._graph import feeders
from kerasx.checkpoints._foreign import _names
from kerasx.checkpoints._foreign._tf2.graph import Node


def in_doubt(
    model: keras.Model, saved: list[Node], pairs: dict[keras.Layer, Node]
) -> list[keras.Layer]:
    """Returns the layers in `pairs`, which were paired by order, that could have been swapped.

    `saved` is all the saved model's layers, with or without weights.
    """
    if isinstance(model, keras.Sequential):
        return []
    alike = collections.defaultdict(list)
    for layer, node in pairs.items():
        shapes = sorted(tuple(each.shape) for each in layer.weights)
        if shapes == sorted(each.shape for each in node.weights()):
            alike[*shapes].append(layer)
    layout = [bool(getattr(each, "weights", None)) for each in model.operations]
    has_same_layout = layout == [bool(each.weights()) for each in saved]
    names = {layer: _first_names(layer, node) for layer, node in pairs.items()}
    fed_by, found = feeders(model), set[keras.Layer]()
    for group in alike.values():
        for first, second in itertools.combinations(group, 2):
            is_chain = (first in fed_by[second]) != (second in fed_by[first])
            agree = _agree(names[first], names[second])
            if not (is_chain or (has_same_layout if agree is None else agree)):
                found |= {first, second}
    return [layer for layer in pairs if layer in found]


_Names = tuple[tuple[str, int], tuple[str, int]]


def _first_names(layer: keras.Layer, node: Node) -> _Names:
    """The layer's name now and then. A nested model goes by its first layer with weights."""
    paths = (layer.weights[0].path, node.weights()[0].name)
    own, saved = (_names.split(path.rpartition("/")[0].rpartition("/")[2]) for path in paths)
    if own[0] == saved[0] and not own[1] and not saved[1] and paths[1].count("/") > 1:
        # The parts of a layer, such as an attention's `query`, have one name in all of its kind.
        outer = (_names.split(name) for name in (layer.name, paths[1].partition("/")[0]))
        own, saved = outer
    return own, saved


def _agree(first: _Names, second: _Names) -> bool | None:
    """Whether automatic names, which count up, confirm the order. None if they can't tell."""
    own, saved = zip(first, second, strict=True)
    own_kinds, saved_kinds = ([kind for kind, _ in each] for each in (own, saved))
    if own[0] == own[1] or saved[0] == saved[1] or sorted(own_kinds) != sorted(saved_kinds):
        return None
    return (own[0] < own[1]) == (saved[0] < saved[1])
