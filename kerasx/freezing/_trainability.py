"""Changes which layers train."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx.freezing import _changes, _patterns
from kerasx.freezing._patterns import Layers, Patterns
from kerasx.freezing._report import FreezeReport


def freeze(model: keras.Model, patterns: Patterns, *, exclude: Patterns = ()) -> FreezeReport:
    """Freezes the layers that match, from the next batch on, with no new `compile`.

    The other variables keep their optimizer state.

    Examples:
        >>> layers = [keras.layers.Dense(2, name=name) for name in ("stem", "body", "head")]
        >>> network = keras.Sequential([keras.Input((2,)), *layers])
        >>> kerasx.freeze(network, ".*", exclude="head").layers
        ['stem', 'body']

    Args:
        model: Any Keras model. A compiled model that it is part of follows the change.
        patterns: A regex or a list of them. Each is tried with `re.match` on each layer's name, and
            on its path below the model (`backbone/conv1_bn`). A container stands for all in it.
        exclude: Patterns of layers to leave as they are.

    Returns:
        What was matched.

    Raises:
        ValueError: If a pattern is invalid or empty, or matches nothing. Nothing is changed.
    """
    return _change(model, patterns, exclude, trainable=False, batch_norm=True)


def unfreeze(
    model: keras.Model,
    patterns: Patterns | None = None,
    *,
    exclude: Patterns = (),
    batch_norm: bool = False,
) -> FreezeReport:
    """Lets the layers that match train, from the next batch on, with no new `compile`.

    Examples:
        >>> layers = [keras.layers.Dense(2), keras.layers.BatchNormalization()]
        >>> network = keras.Sequential([keras.Input((2,)), *layers])
        >>> network.trainable = False
        >>> kerasx.unfreeze(network).trainable_parameters
        6

    Args:
        model: Any Keras model.
        patterns: As in `freeze`. By default, all layers.
        exclude: As in `freeze`.
        batch_norm: Whether to unfreeze batch normalization too. Its statistics then move again,
            which can undo what a pretrained model has learned.

    Returns:
        What was matched.
    """
    return _change(model, ".*" if patterns is None else patterns, exclude, True, batch_norm)


def _change(
    model: keras.Model, patterns: Patterns, exclude: Patterns, trainable: bool, batch_norm: bool
) -> FreezeReport:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    layers = _patterns.layer_paths(model)
    matches = _patterns.matches("patterns", patterns, layers)
    if not matches:
        raise ValueError(f"`patterns` must have a pattern. Received: patterns={patterns!r}")
    spared = ids_in(_patterns.matches("exclude", exclude, layers).values())
    kept = set() if batch_norm else frozen_batch_norms(layers)
    for pattern, found in matches.items():
        if ids_in([found]) <= kept:
            warn(f"'{pattern}' matches only batch normalization, which needs `batch_norm=True`.")
    spared |= kept
    with _changes.followed(model):
        set_trainable(model, ids_in(matches.values()) - spared, trainable)

    def leaves(found: Layers) -> list[str]:
        return [
            path for path, layer in found.items() if id(layer) not in spared and _is_leaf(layer)
        ]

    listed = {pattern: leaves(found) for pattern, found in matches.items()}
    union = {path for paths in listed.values() for path in paths}
    in_order = [path for path in layers if path in union]
    return FreezeReport(in_order, listed, _size(model.trainable_weights), _size(model.weights))


def ids_in(selections: Iterable[Layers]) -> set[int]:
    return {id(layer) for found in selections for layer in found.values()}


def frozen_batch_norms(layers: Layers) -> set[int]:
    kind = keras.layers.BatchNormalization
    return {id(each) for each in layers.values() if isinstance(each, kind) and not each.trainable}


def set_trainable(model: keras.Model, chosen: set[int], trainable: bool) -> None:
    """Sets the chosen layers' own variables. A model, or a parent of any that trains, stays on.

    Under a frozen parent, Keras trains a child or doesn't, depending on who asks for its variables.
    """

    def visit(layer: keras.Layer, ancestors: set[int]) -> bool:
        children = [each for each in _keras.sublayers(layer) if id(each) not in ancestors]
        below = [visit(child, ancestors | {id(layer)}) for child in children]
        is_chosen = id(layer) in chosen
        if is_chosen:
            for variable in _to_set(layer, trainable):
                variable.trainable = trainable
            if not (trainable or layer.built):
                _freeze_what_it_builds(layer)
        if (any(below) and (trainable or is_chosen)) or (is_chosen and trainable):
            _keras.set_own_trainable(layer, True)
        elif is_chosen and not (children and isinstance(layer, keras.Model) and layer.built):
            _keras.set_own_trainable(layer, False)
        return layer.trainable and not isinstance(layer, keras.layers.InputLayer)

    visit(model, set())


def _to_set(layer: keras.Layer, trainable: bool) -> list[keras.Variable]:
    """Unfreezing spares what was frozen on its own, such as the base weights of LoRA."""
    variables = _keras.own_trainable_weights(layer)
    if not trainable:
        return variables
    if layer.trainable and not _keras.sublayers(layer):
        return []
    is_adapted = getattr(layer, "lora_enabled", False)
    return [
        each for each in variables if not (is_adapted and each.name in ("kernel", "embeddings"))
    ]


def _freeze_what_it_builds(layer: keras.Layer) -> None:
    """Keras passes the flag on to a layer's later variables, but not to its later sublayers."""
    build = layer.build

    @functools.wraps(build)
    def frozen_build(*arguments: Any, **keywords: Any) -> None:
        undo()
        known = set(map(id, _keras.sublayers(layer)))
        layer.build(*arguments, **keywords)
        for child in _keras.sublayers(layer):
            if id(child) not in known and not layer.trainable:
                child.trainable = False

    undo = _keras.shadow(layer, "build", frozen_build)


def _is_leaf(layer: keras.Layer) -> bool:
    return not _keras.sublayers(layer) or bool(_keras.own_trainable_weights(layer))


def _size(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
