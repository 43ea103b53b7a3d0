"""Learning rates by layer."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras

from kerasx import _keras
from kerasx._model import _rates
from kerasx._model._places import network_of
from kerasx.freezing import _changes, _patterns
from kerasx.freezing._patterns import Layers
from kerasx.freezing._report import summary_of


@dataclasses.dataclass(frozen=True, repr=False)
class RateReport:
    """The factors that a model's learning rates have now. It prints as a line for each.

    Examples:
        >>> network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
        >>> network.compile("adam", "mse")
        >>> kerasx.scale_rates(network, {"head": 10}).factors
        {'head/kernel': 10.0, 'head/bias': 10.0}

    Attributes:
        factors: By the path of each variable that can train, frozen ones too.
        layers: For each factor, the layers that have it, or the variables if a layer has several.
    """

    factors: dict[str, float]
    layers: dict[float, list[str]]

    def __repr__(self) -> str:
        rows = self.layers.items()
        return "\n".join(
            summary_of(f"{factor:.4g} times the rate: ", each) for factor, each in rows
        )


def scale_rates(model: keras.Model, factors: Mapping[Any, float]) -> RateReport:
    """Multiplies the learning rate of some layers or variables, as a PyTorch parameter group does.

    Decoupled weight decay is scaled with it. There is still one optimizer, with one schedule, clip
    norm and loss scale. The factors outlast freezing, unfreezing and a new `compile`.

    Examples:
        >>> layers = [keras.layers.Dense(2, name=name) for name in ("stem", "body", "head")]
        >>> network = keras.Sequential([keras.Input((2,)), *layers])
        >>> network.compile("adam", "mse")
        >>> kerasx.scale_rates(network, {"stem|body": 0.1, "stem": 0.01})
        0.01 times the rate: stem
        0.1 times the rate: body
        1 times the rate: head

    Args:
        model: A compiled model that has been built, or a part of one.
        factors: For a pattern as in `freeze`, its factor. The last that matches wins. What none
            matches keeps the factor that it has.

    Returns:
        All the model's factors.

    Raises:
        ValueError: If a pattern matches nothing. Nothing is changed.
    """
    layers = _layers_of(model)
    if not isinstance(factors, Mapping) or not factors:
        raise ValueError(f"`factors` must map patterns to numbers. Received: factors={factors!r}")
    chosen: dict[int, float] = {}
    for pattern, factor in factors.items():
        factor = _checked("Each of `factors`", factor)
        for found in _patterns.matches("factors", pattern, layers).values():
            chosen.update(dict.fromkeys(found.variable_ids(), factor))
    return _set(model, layers, chosen)


def decay_rates(model: keras.Model, pattern: Any, factor: float) -> RateReport:
    r"""Gives each group of layers `factor` times the learning rate of the group after it.

    With n groups, what follows the last has the factor 1, the last group `factor`, the first
    `factor**n`, and what precedes it `factor**(n + 1)`. A layer between two groups goes with the
    earlier. Otherwise it is like `scale_rates`.

    Examples:
        >>> names = ["stem", "block1_a", "block1_b", "block2_a", "head"]
        >>> network = keras.Sequential([keras.layers.Dense(2, name=name) for name in names])
        >>> network.build((None, 2))
        >>> network.compile("adam", "mse")
        >>> kerasx.decay_rates(network, r"block\d+", 0.5)
        0.125 times the rate: stem
        0.25 times the rate: block1_a, block1_b
        0.5 times the rate: block2_a
        1 times the rate: head

    Args:
        model: A compiled model that has been built, or a part of one.
        pattern: A regex. Layers in which it matches the same text are a group, and the groups are
            in the model's order. With a class or a list of layers, each layer is a group.
        factor: Usually between 0.6 and 0.95.

    Returns:
        All the model's factors.
    """
    layers, factor = _layers_of(model), _checked("`factor`", factor)
    groups = _patterns.groups("pattern", pattern, layers)
    ranks = {group: rank for rank, group in enumerate(dict.fromkeys(groups.values()))}
    last, rank, chosen = list(groups)[-1], -1, dict[int, float]()
    for path, layer in layers.items():
        rank = ranks[groups[path]] if path in groups else rank
        # A model's own variables, such as a learned temperature, count as its head.
        power = 0 if layer is network_of(model) else len(ranks) - rank
        for variable in _keras.own_trainable_weights(layer):
            chosen.setdefault(id(variable), factor**power)
        if path == last:
            rank = len(ranks)
    return _set(model, layers, chosen)


def _layers_of(model: keras.Model) -> Layers:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not _changes.trainers_of(model):
        raise ValueError(f"`model` must be compiled, or be part of a model that is: {model.name}")
    layers = _patterns.layer_paths(model)
    unbuilt = [path for path, each in layers.items() if not each.built]
    if unbuilt and not network_of(model).built:
        raise ValueError(
            f"`model` must be built, as the factors go to its variables. {unbuilt[0]} has none "
            "yet: give the model an `Input`, or call it on a batch."
        )
    return layers


def _checked(name: str, factor: Any) -> float:
    is_number = isinstance(factor, numbers.Real) and not isinstance(factor, bool)
    if not (is_number and 0 <= float(factor) < math.inf):
        raise ValueError(f"{name} must be a number of at least 0. Received: {factor!r}")
    return float(factor)


def _set(model: keras.Model, layers: Layers, chosen: dict[int, float]) -> RateReport:
    report = RateReport({}, {})
    with _changes.followed(model):
        for path, layer in layers.items():
            own = {}
            for name, variable in _patterns.variables_in({path: layer}).items():
                _keras.set_rate_factor(
                    variable, chosen.get(id(variable), _keras.rate_factor(variable))
                )
                own[name] = _keras.rate_factor(variable)
            report.factors.update(own)
            for name, factor in own.items():
                listed = report.layers.setdefault(factor, [])
                entry = path if len(set(own.values())) == 1 else name
                listed += [entry] * (entry not in listed[-1:])
        for each in _changes.trainers_of(model):
            _rates.apply(each)
    return report
