"""Finds each variable of a Keras 3 model in a checkpoint, by how the objects hold one another."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

import keras

from kerasx import _keras
from kerasx._model import _places
from kerasx.checkpoints._foreign._names import is_automatic
from kerasx.checkpoints._foreign._tf2 import branches
from kerasx.checkpoints._foreign._tf2.graph import Node

# This gives Keras 2's name for a variable that has another name in Keras 3.
_RENAMED = {"kernel": "depthwise_kernel"}


@dataclasses.dataclass
class Pairing:
    """The result of pairing a model's variables with those below one node."""

    pairs: list[tuple[keras.Variable, Node]] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    # These layers may have changed places. Each comes with the place and the node it was given.
    doubts: list[tuple[keras.Layer, str, Node]] = dataclasses.field(default_factory=list)
    # These are the entries of `names` that were found.
    mapped: set[str] = dataclasses.field(default_factory=set)


def pair(
    model: keras.Layer, node: Node, by_names: bool, partial: bool, names: Mapping[str, str]
) -> Pairing:
    """Pairs a model's variables with saved ones. A layer's own are all paired, or none is."""
    pairing = Pairing()
    walk = _Walk(pairing, partial, names)
    found = dict(_by_names(model, node) if by_names else walk.visit(model, node))
    listed: set[int] = set()
    for layer in _places.layer_places(model).values():
        own = [each for each in _own_weights(layer) if id(each) not in listed]
        listed.update(map(id, own))
        problems = [_problem(variable, found.get(id(variable))) for variable in own]
        if not any(problems):
            pairing.pairs += [(variable, found[id(variable)]) for variable in own]
        elif partial:
            problems = [
                p or f"{v.path} is in a layer that doesn't fit"
                for v, p in zip(own, problems, strict=True)
            ]
        pairing.problems += filter(None, problems)
    used = set(found.values())
    extra = (each for each in node.weights() if each not in used)
    pairing.problems += [f"{each.name} {each.shape} is only in the checkpoint" for each in extra]
    return pairing


def _problem(variable: keras.Variable, saved: Node | None) -> str | None:
    shape = tuple(variable.shape)
    if saved is None:
        return f"{variable.path} {shape} is not in the checkpoint"
    if saved.shape != shape:
        return f"{variable.path} has shape {shape}, and {saved.shape} in the checkpoint"
    return None


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    weights = set(map(id, layer.weights))
    return [variable for variable in _keras.own_variables(layer) if id(variable) in weights]


def _by_names(model: keras.Layer, root: Node) -> Iterator[tuple[int, Node]]:
    for variable in model.weights:
        parts = variable.path.split("/")
        for name in (parts[-1], _RENAMED.get(parts[-1])):
            paths = ("/".join([*parts[start:-1], str(name)]) for start in range(len(parts) - 1))
            if node := next(filter(None, map(root.children.get, paths)), None):
                yield id(variable), node


class _Walk:
    def __init__(self, pairing: Pairing, partial: bool, names: Mapping[str, str]) -> None:
        self._names = names
        self._pairing, self._partial, self._seen = pairing, partial, set[int]()

    def visit(self, layer: keras.Layer, node: Node) -> Iterator[tuple[int, Node]]:
        if id(layer) in self._seen:
            return
        self._seen.add(id(layer))
        for variable in _own_weights(layer):
            held = _places.attributes(layer, keras.Variable)
            labels = [label for label, each in held if each is variable] + [variable.name]
            saved = map(node.child, [*labels, _RENAMED.get(variable.name, variable.name)])
            if found := next((each for each in saved if each and each.key), None):
                yield id(variable), found
        for child, child_node in self._children(layer, node):
            yield from self.visit(child, child_node)

    def _children(self, layer: keras.Layer, node: Node) -> Iterator[tuple[keras.Layer, Node]]:
        if _keras.is_graph(layer):
            yield from self._in_graph(layer, node)
            return
        for label, child in _places.attributes(layer, keras.Layer):
            if found := node.child(label):
                yield child, found

    def _in_graph(self, model: keras.Model, root: Node) -> Iterator[tuple[keras.Layer, Node]]:
        """Pairs layers by the names that someone chose, and the rest in order.

        Automatic names depend on what else the process has built, but the order can change too,
        where a branch has more or fewer operations in Keras 3.
        """
        labels = [label for label in root.children if re.fullmatch(r"layer-\d+", label)]
        places = {root.children[each]: each for each in sorted(labels, key=lambda n: int(n[6:]))}
        layers = [each for each in model.layers if each.weights]
        nodes = [each for each in places if each.weights()]
        names = {node: _layer_name(node) for node in nodes}
        by_name: dict[keras.Layer, Node] = {}
        for layer in sorted(layers, key=lambda each: each.name not in self._names):
            wanted = self._names.get(layer.name, layer.name)
            named = [node for node in nodes if wanted in (names[node], places[node])]
            if len(named) != 1 or named[0] in by_name.values():
                continue
            if layer.name in self._names:
                self._pairing.mapped.add(layer.name)
            if layer.name in self._names or not is_automatic(layer.name, layer):
                by_name[layer] = named[0]
        yield from by_name.items()
        unnamed = (node for node in nodes if node not in by_name.values())
        in_order = zip((each for each in layers if each not in by_name), unnamed, strict=False)
        rest = {}
        for layer, node in in_order:
            is_renamed = not any(is_automatic(name, layer) for name in (layer.name, names[node]))
            # A saved layer with another name in another place is taken for another layer.
            is_moved = layers.index(layer) != nodes.index(node)
            if not (is_renamed and (self._partial or is_moved)):
                rest[layer] = node
        for layer in branches.in_doubt(model, list(places), rest):
            self._pairing.doubts.append((layer, places[rest[layer]], rest[layer]))
        yield from rest.items()


def _layer_name(node: Node) -> str:
    """Returns the scope that the names of a node's variables share.

    The result is empty for a nested model, which may have no scope.
    """
    scopes = [each.name.split("/")[:-1] for each in node.weights()]
    is_leaf = any(each.key for each in node.parts().values())
    if "layer-0" in node.children or not all(scopes):
        return ""
    return scopes[0][-1] if is_leaf and len(set(map(tuple, scopes))) == 1 else scopes[0][0]
