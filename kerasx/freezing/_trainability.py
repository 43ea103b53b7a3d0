"""Changes which layers train."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _places
from kerasx.freezing import _changes, _patterns
from kerasx.freezing._patterns import Layers, Match, Patterns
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
        patterns: A regex, a layer, a class of layers, a variable, or a list of them. A regex is
            tried with `re.match` on each layer's name, and on its path below the model
            (`backbone/conv1_bn`). If it matches no layer, it is tried on the variables (`bias`,
            `.*lora`). A container stands for all in it.
        exclude: Patterns of what to leave as it is.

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
    excluded = Match.union(_patterns.matches("exclude", exclude, layers).values())
    kept = Match() if batch_norm else frozen_batch_norms(layers)
    chosen, spared = Match.union(matches.values()), Match.union([excluded, kept])
    # A slice of `model.layers` is one choice, and may well have batch normalization in it.
    is_by_layers = any(isinstance(n, keras.Layer) for n in _patterns.as_list("patterns", patterns))
    for pattern, found in {", ".join(matches): chosen}.items() if is_by_layers else matches.items():
        if (found.layers or found.variables) and kept.covers(found):
            warn(f"'{pattern}' matches only batch normalization, which needs `batch_norm=True`.")
    with _changes.followed(model):
        set_trainable(model, chosen, spared, trainable)
    spared_layers, spared_variables = spared.layer_ids(), spared.variable_ids()

    def paths_in(found: Match) -> list[str]:
        whole = (
            n
            for n, each in found.layers.items()
            if id(each) not in spared_layers and _is_leaf(each)
        )
        return [*whole, *(n for n, v in found.variables.items() if id(v) not in spared_variables)]

    paths, wanted = set(paths_in(chosen)), chosen.variable_ids() - excluded.variable_ids()
    return FreezeReport(
        [path for path in layers if path in paths],
        {pattern: paths_in(found) for pattern, found in matches.items()},
        size_of(model.trainable_weights),
        size_of(model.weights),
        [path for path in chosen.variables if path in paths],
        [path for path, each in kept.layers.items() if wanted & Match({path: each}).variable_ids()],
    )


def frozen_batch_norms(layers: Layers) -> Match:
    kind = keras.layers.BatchNormalization
    return Match(
        {n: each for n, each in layers.items() if isinstance(each, kind) and not each.trainable}
    )


def set_trainable(model: keras.Model, chosen: Match, spared: Match, trainable: bool) -> None:
    """Sets the chosen variables. A model, or a layer with anything in it that trains, stays on.

    Under a frozen parent, Keras trains a child or doesn't, depending on who asks for its variables.
    """
    whole, left = chosen.layer_ids() - spared.layer_ids(), spared.variable_ids()
    named = set(map(id, chosen.variables.values()))

    def visit(layer: keras.Layer, ancestors: set[int]) -> bool:
        children = [each for each in _keras.sublayers(layer) if id(each) not in ancestors]
        below = [visit(child, ancestors | {id(layer)}) for child in children]
        own, is_chosen, was_on = (
            _keras.own_trainable_weights(layer),
            id(layer) in whole,
            layer.trainable,
        )
        wanted = named | set(map(id, _to_set(layer, trainable) if is_chosen else ()))
        wanted -= left | (_adapted_ids(layer) if trainable else set())
        targets = [each for each in own if id(each) in wanted]
        for variable in targets:
            variable.trainable = trainable
            _places.set_singled_out(variable, not trainable)
        if is_chosen and not (trainable or layer.built):
            _freeze_what_it_builds(layer)
        is_part_on = any(below) or (was_on and any(each.trainable for each in own))
        if (is_part_on and (trainable or is_chosen)) or (trainable and (is_chosen or targets)):
            _keras.set_own_trainable(layer, True)
        elif is_chosen and not (children and isinstance(layer, keras.Model) and layer.built):
            _keras.set_own_trainable(layer, False)
        for variable in own if layer.trainable != was_on else ():
            _places.set_singled_out(variable, layer.trainable and not variable.trainable)
        return layer.trainable and not isinstance(layer, keras.layers.InputLayer)

    visit(model, set())


def _to_set(layer: keras.Layer, trainable: bool) -> list[keras.Variable]:
    """Returns the layer's own variables whose flag is to be set.

    Unfreezing spares what the script has frozen by hand in a layer that trains.
    """
    variables = _keras.own_trainable_weights(layer)
    if not trainable:
        return [each for each in variables if each.trainable]
    if layer.trainable and not _keras.sublayers(layer):
        return list(filter(_places.is_singled_out, variables))
    return variables


def _adapted_ids(layer: keras.Layer) -> set[int]:
    """Returns the `id`s of the layer's base weights if it uses LoRA."""
    variables = _keras.own_trainable_weights(layer) if getattr(layer, "lora_enabled", False) else ()
    return {id(each) for each in variables if each.name in ("kernel", "embeddings")}


def _freeze_what_it_builds(layer: keras.Layer) -> None:
    """Makes a frozen layer freeze the sublayers that it builds later.

    Keras passes the flag on to a layer's later variables, but not to its later sublayers.
    """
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


def size_of(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
