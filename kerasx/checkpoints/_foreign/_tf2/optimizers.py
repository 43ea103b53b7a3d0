"""Finds the state of Adam, SGD and RMSprop, from before and since Keras 2.11."""

import collections
import re
from collections.abc import Iterator

import keras

from kerasx import _keras
from kerasx._model import _optimizers, _places
from kerasx._model._named_optimizers import leaves
from kerasx.checkpoints._foreign._tf2.graph import Node

# This gives Keras 3's name for a slot, from its name before 2.11 or its list's name since.
_SLOTS = {
    **dict.fromkeys(("m", "momentum", "momentums", "_momentums"), "momentum"),
    **dict.fromkeys(("v", "rms", "_velocities"), "velocity"),
    **dict.fromkeys(("vhat", "_velocity_hats"), "velocity_hat"),
    **dict.fromkeys(("mg", "_average_gradients"), "average_gradient"),
    "_model_variables_moving_average": "average",
}
_KINDS = re.compile(r"(?:training\w*/)?(AdamW?|SGD|RMSprop|Nadam|Adamax|Ada[a-z]+|Ftrl|Lion)\b")
_CARRIED = (keras.optimizers.Adam, keras.optimizers.SGD, keras.optimizers.RMSprop)

Pairs = list[tuple[keras.Variable, Node]]


def pair(model: keras.Model, root: Node, own: Node, weights: Pairs) -> Pairs | None:
    """Builds the model's optimizer and pairs its variables. Returns None unless all were saved."""
    updaters = leaves(model.optimizer)
    if len(updaters) != 1 or not isinstance(optimizer := updaters[0], _CARRIED):
        return None
    saved_weights = [node for _, node in weights]
    nodes = [own.child("optimizer")] if own.child("optimizer") else root.walk(everything=True)
    candidates = {}
    for node in nodes:
        if node and node.is_optimizer and _is_of_kind(node, optimizer):
            slots = {(slot, target): value for slot, target, value in _slots(node, saved_weights)}
            if slots or not _slot_nodes(node):
                candidates[node] = slots
    if len(candidates) != 1:
        return None
    if not model.optimizer.built:
        _optimizers.build(model, model.optimizer, model.trainable_variables)
    [(node, slots)] = candidates.items()
    pairs = _pair_state(model, optimizer, node, root, weights, slots)
    # A tool that strips an optimizer's tensors from a checkpoint leaves their nodes in its graph.
    return pairs if pairs and all(saved.key for _, saved in pairs) else None


def _pair_state(
    model: keras.Model,
    optimizer: keras.Optimizer,
    node: Node,
    root: Node,
    weights: Pairs,
    slots: dict[tuple[str, Node], Node],
) -> Pairs | None:
    step = node.child("iterations") or node.child("iter") or root.child("estimator_global_step")
    if step is None:
        return None
    variables = _places.variable_places(_places.layer_places(model))
    saved_of = {id(variable): saved for variable, saved in weights}
    pairs, trained = [], {target for _, target in slots}
    for place, variable in _places.optimizer_variable_places(optimizer, variables).items():
        target_place, _, slot = place.rpartition("/")
        if place == "iteration":
            pairs.append((variable, step))
        elif variable is _keras.settable_learning_rate(optimizer):
            pairs += (
                [(variable, rate)] if (rate := node.child("learning_rate")) and rate.key else []
            )
        elif target_place not in variables:
            return None
        elif (target := saved_of[id(variables[target_place])]) in trained or not trained:
            if (slot, target) not in slots:
                return None
            pairs.append((variable, slots[slot, target]))
    scale = node.child("loss_scale[current_loss_scale]")
    if scale and isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        pairs.append((model.optimizer.dynamic_scale, scale))
    return pairs


def _slots(optimizer: Node, weights: list[Node]) -> Iterator[tuple[str, Node, Node]]:
    for name, target, value in optimizer.slots:
        if name in _SLOTS and target in weights:
            yield _SLOTS[name], target, value
    # Since 2.11, a slot is tied to its variable only by a name like `Adam/m/dense/kernel`.
    by_name = collections.defaultdict(list)
    for weight in weights:
        by_name[weight.name, weight.shape].append(weight)
    found = []
    for label in _SLOTS.keys() & optimizer.children.keys():
        for value in optimizer.children[label].children.values():
            parts = value.name.split("/")
            keys = (("/".join(parts[start:]), value.shape) for start in range(1, len(parts)))
            if targets := next(filter(None, map(by_name.get, keys)), None):
                found.append((_SLOTS[label], targets, value))
    if all(len(targets) == 1 for _, targets, _ in found):
        yield from ((slot, target, value) for slot, [target], value in found)


def _slot_nodes(optimizer: Node) -> list[Node]:
    lists = (optimizer.children[label] for label in _SLOTS.keys() & optimizer.children.keys())
    return [value for *_, value in optimizer.slots] + [
        v for n in lists for v in n.children.values()
    ]


def _is_of_kind(node: Node, optimizer: keras.Optimizer) -> bool:
    """Returns whether the saved optimizer is of the same class as `optimizer`.

    Slots of one name mean different things in different optimizers.
    """
    named = [*_slot_nodes(node), *node.walk(everything=True)]
    kinds = {match[1].removesuffix("W") for each in named if (match := _KINDS.match(each.name))}
    return kinds <= {kind.__name__ for kind in _CARRIED if isinstance(optimizer, kind)}
