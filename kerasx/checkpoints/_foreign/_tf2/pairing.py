"""Finds each variable of a Keras 3 model in a checkpoint, by how the objects hold one another."""

import dataclasses
import re
from collections.abc import Iterator

import keras

from kerasx import _keras
from kerasx._model import _places
from kerasx.checkpoints._foreign._tf2.graph import Node

# What Keras 2 called it, where Keras 3 has another name.
_RENAMED = {"kernel": "depthwise_kernel"}


@dataclasses.dataclass
class Pairing:
    """A model's variables against those below one node."""

    pairs: list[tuple[keras.Variable, Node]] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    # Layers of one shape that only their positions tell apart, against the order of their names.
    doubts: list[str] = dataclasses.field(default_factory=list)


def pair(model: keras.Layer, node: Node, by_names: bool, partial: bool) -> Pairing:
    """A layer's own variables are paired all together, or not at all."""
    pairing = Pairing()
    found = dict(_by_names(model, node) if by_names else _Walk(pairing, partial).visit(model, node))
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
    def __init__(self, pairing: Pairing, partial: bool) -> None:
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
            numbered = {int(n[6:]): v for n, v in node.children.items() if re.match(r"layer-\d", n)}
            saved = [numbered[index] for index in sorted(numbered) if numbered[index].weights()]
            yield from self._in_graph([each for each in layer.layers if each.weights], saved)
            return
        for label, child in _places.attributes(layer, keras.Layer):
            if found := node.child(label):
                yield child, found

    def _in_graph(
        self, layers: list[keras.Layer], nodes: list[Node]
    ) -> Iterator[tuple[keras.Layer, Node]]:
        """By the names that someone chose, and the rest in order.

        Automatic names depend on what else the process has built, but the order can change too,
        where a branch has more or fewer operations in Keras 3.
        """
        names = {node: _layer_name(node) for node in nodes}
        by_name = {}
        for layer in layers:
            named = [node for node in nodes if names[node] == layer.name]
            if len(named) == 1 and not _is_automatic(layer.name, layer):
                by_name[layer] = named[0]
        yield from by_name.items()
        unnamed = (node for node in nodes if node not in by_name.values())
        rest = list(zip((each for each in layers if each not in by_name), unnamed, strict=False))
        self._note_doubts(rest)
        for layer, node in rest:
            is_renamed = not any(_is_automatic(name, layer) for name in (layer.name, names[node]))
            # Another name in another place is another layer.
            is_moved = layers.index(layer) != nodes.index(node)
            if not (is_renamed and (self._partial or is_moved)):
                yield layer, node

    def _note_doubts(self, pairs: list[tuple[keras.Layer, Node]]) -> None:
        """Automatic names count up as layers are made, and a nested model goes by its first."""
        alike: dict[object, list[tuple[int, int, str]]] = {}
        for layer, node in pairs:
            scopes = (
                name.rpartition("/")[0] for name in (layer.weights[0].path, node.weights()[0].name)
            )
            own, saved = (scope.rpartition("/")[2] for scope in scopes)
            if re.sub(r"_\d+$", "", own) == re.sub(r"_\d+$", "", saved):
                kind = (type(layer), *(tuple(each.shape) for each in layer.weights))
                alike.setdefault(kind, []).append((_number(own), _number(saved), layer.name))
        for group in alike.values():
            if sorted(group) != sorted(group, key=lambda each: (each[1], each[0], each[2])):
                self._pairing.doubts += [name for *_, name in group]


def _layer_name(node: Node) -> str:
    """The scope that its variables' names share. Empty for a nested model, which may have none."""
    scopes = [each.name.split("/")[:-1] for each in node.weights()]
    is_leaf = any(each.key for each in node.parts().values())
    if "layer-0" in node.children or not all(scopes):
        return ""
    return scopes[0][-1] if is_leaf and len(set(map(tuple, scopes))) == 1 else scopes[0][0]


def _is_automatic(name: str, layer: keras.Layer) -> bool:
    stem = re.sub(r"_\d+$", "", name)
    return stem.replace("_", "") in ("", type(layer).__name__.lower(), "model")


def _number(name: str) -> int:
    return int(match[1]) if (match := re.search(r"_(\d+)$", name)) else 0
