"""Gives each variable of an optimizer a learning rate and a step count of its own."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._keras._checks import Undo, checked, require, shadow

_UPDATES, _FACTOR = "_kerasx_updates", "_kerasx_rate_factor"
# Nadam's momentum rises as `1 - 0.5 * 0.96**step`. This table has the logarithms of its running
# products. The last entry equals the limit in all its digits.
_NADAM_LOGS = np.cumsum([0, *np.log1p(-0.5 * 0.96 ** np.arange(1, 512))]).astype("float32")


def rate_factor(variable: Any) -> float:
    return getattr(variable, _FACTOR, 1.0)


def set_rate_factor(variable: keras.Variable, factor: float) -> None:
    """Sets a variable's factor on the rate. An optimizer with `Updates` uses it once retraced."""
    setattr(variable, _FACTOR, factor)


def first_steps(optimizer: keras.Optimizer) -> dict[int, int]:
    """Returns, by each late variable's `id`, the count of updates before it joined."""
    updates = vars(optimizer).get(_UPDATES)
    return dict(updates.first_steps) if updates else {}


def set_first_steps(
    optimizer: keras.Optimizer, steps: dict[int, int], retrace: Callable[[], None]
) -> None:
    """Sets the first steps. `retrace` is called when loading earlier values changes them."""
    if steps or _UPDATES in vars(optimizer):
        updates = Updates.of(optimizer)
        updates.first_steps, updates.retrace = steps, retrace


def with_schedule(optimizer: keras.Optimizer, schedule: Any) -> Undo:
    """Gives the optimizer a schedule. Unlike the setter, it keeps the variable of the rate."""
    return shadow(optimizer, "_learning_rate", schedule)


class Updates:
    """Gives each variable its own factor on the rate, and its own count of updates.

    It acts after the clipping and the accumulation, which stay the same for all variables.
    It adds no variable and no setting, so the optimizer is saved and loaded as Keras's own.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        require(optimizer, "_iterations", "_get_current_learning_rate", "_use_weight_decay")
        self.first_steps: dict[int, int] = {}
        self.retrace: Callable[[], None] = lambda: None
        self._optimizer = optimizer
        self._is_nadam = isinstance(optimizer, keras.optimizers.Nadam)
        self._step_into("load_own_variables", self._load)
        self._step_into("set_weights", self._load)
        self._step_into("_apply_weight_decay", self._decay)
        # PyTorch's own optimizers update many variables in one call.
        if hasattr(optimizer, "_parallel_update_step"):
            self._step_into("_parallel_update_step", self._update_groups)
        else:
            self._step_into("update_step", self._update_one)

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Updates":
        if _UPDATES not in vars(optimizer):
            vars(optimizer)[_UPDATES] = cls(optimizer)
        return vars(optimizer)[_UPDATES]

    def _step_into(self, name: str, method: Callable[..., None]) -> None:
        require(self._optimizer, name)
        shadow(self._optimizer, name, functools.partial(method, getattr(self._optimizer, name)))

    def _load(self, load: Callable[[Any], None], values: Any) -> None:
        load(values)
        now = int(ops.convert_to_numpy(self._optimizer.iterations))
        if any(step > now for step in self.first_steps.values()):
            self.first_steps = {key: step for key, step in self.first_steps.items() if step <= now}
            self.retrace()

    def _decay(self, decay: Callable[[list[Any]], None], variables: list[Any]) -> None:
        optimizer, groups = self._optimizer, collections.defaultdict(list)
        is_muon = hasattr(optimizer, "adam_weight_decay")
        for variable in variables if optimizer.weight_decay is not None or is_muon else ():
            if optimizer._use_weight_decay(variable):
                groups[self._settings(variable)[0]].append(variable)
        for factor, group in groups.items():
            with self._rate_times(factor):
                decay(group)

    def _update_one(
        self, update: Callable[..., None], gradient: Any, variable: Any, learning_rate: Any
    ) -> None:
        factor, first_step = self._settings(variable)
        rate = learning_rate if factor == 1 else learning_rate * factor
        with self._counting_from(first_step, rate, factor):
            update(gradient, variable, rate)

    def _update_groups(
        self, update: Callable[..., None], gradients: list[Any], variables: list[Any], rate: Any
    ) -> None:
        groups: dict[tuple[float, int], list[int]] = collections.defaultdict(list)
        for index, variable in enumerate(variables):
            groups[self._settings(variable)].append(index)
        # Nadam moves its product on in each call.
        product = self._optimizer._u_product if self._is_nadam else None
        before = after = None if product is None else ops.copy(product.value)
        for (factor, first_step), indices in groups.items():
            own_rate = rate if factor == 1 else rate * factor
            with self._counting_from(first_step, own_rate, factor):
                if product is not None:
                    product.assign(self._nadam_product(0) if first_step else before)
                update([gradients[n] for n in indices], [variables[n] for n in indices], own_rate)
            if product is not None and not first_step:
                after = ops.copy(product.value)
        if product is not None:
            product.assign(after)

    @checked
    def _settings(self, variable: Any) -> tuple[float, int]:
        """Returns a variable's factor and first step. TensorFlow passes its own variables here."""
        own = self._optimizer._trainable_variables[self._optimizer._get_variable_index(variable)]
        return rate_factor(own), self.first_steps.get(id(own), 0)

    @contextlib.contextmanager
    def _rate_times(self, factor: float) -> Iterator[None]:
        """Multiplies the learning rate by `factor` inside the context.

        TensorFlow's replicas take turns in here, so none may build on what another has set.
        """
        attributes, rate = vars(self._optimizer), type(self._optimizer)._get_current_learning_rate
        if factor != 1:
            attributes["_get_current_learning_rate"] = lambda: rate(self._optimizer) * factor
        try:
            yield
        finally:
            attributes.pop("_get_current_learning_rate", None)

    @contextlib.contextmanager
    def _counting_from(self, first_step: int, rate: Any, factor: float) -> Iterator[None]:
        """Makes the optimizer count from `first_step` and use `rate` inside the context.

        A schedule still goes by the optimizer's own count.
        """
        optimizer = self._optimizer
        with contextlib.ExitStack() as undo:
            if first_step or factor != 1:
                undo.callback(shadow(optimizer, "_get_current_learning_rate", lambda: rate))
            if first_step:
                batches = first_step * (optimizer.gradient_accumulation_steps or 1)
                # A script may have set the count back, and a negative one would give NaN.
                own = ops.maximum(optimizer._iterations - batches, 0)
                undo.callback(shadow(optimizer, "_iterations", own))
            if first_step and self._is_nadam and not hasattr(optimizer, "_parallel_update_step"):
                undo.callback(shadow(optimizer, "_u_product", self._nadam_product(1)))
            yield

    def _nadam_product(self, ahead: int) -> Any:
        """What Nadam's running product would be, had it begun with the variable's first step."""
        steps = ops.cast(self._optimizer.iterations, "int32") + ahead
        rise = ops.take(
            ops.convert_to_tensor(_NADAM_LOGS), ops.minimum(steps, len(_NADAM_LOGS) - 1)
        )
        return ops.power(self._optimizer.beta_1, ops.cast(steps, "float32")) * ops.exp(rise)
