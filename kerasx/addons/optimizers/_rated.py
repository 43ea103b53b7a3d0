"""The rate as Keras 2 took it: a number, a tensor, a variable, a schedule or a function."""

import numbers
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import ExponentialDecay, LearningRateSchedule

from kerasx import _keras
from kerasx._messages import check_number
from kerasx.addons.optimizers._base import AddonsOptimizer


class RatedOptimizer(AddonsOptimizer):
    """An optimizer with Keras 2's `lr`, and `decay`, which divides it by `1 + decay * step`."""

    def __init__(self, learning_rate: Any, decay: float = 0.0, **kwargs: Any) -> None:
        rate = plain(kwargs.pop("lr", learning_rate))
        if rate is not None:  # Otherwise a Keras optimizer among the bases has a default.
            kwargs["learning_rate"] = (lambda: rate) if is_variable(rate) else rate
        super().__init__(**kwargs)
        if is_variable(rate):
            _keras.use_as_learning_rate(self, rate)
        self.decay = check_number("decay", decay, 0)

    def _update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        rate = ops.convert_to_tensor(learning_rate)
        if self.decay:
            rate = rate / (1 + self.decay * ops.cast(self.iterations, rate.dtype))
        super()._update_all(gradients, variables, self._begin_update(variables, rate))

    def _begin_update(self, variables: list[keras.Variable], rate: Any) -> Any:
        """Does what goes by the optimizer's count, and not by a variable's. Returns the rate."""
        return rate

    def get_config(self) -> dict[str, Any]:
        undo = _keras.with_schedule(self, storable(_keras.given_learning_rate(self)))
        try:
            return {**super().get_config(), "decay": self.decay}
        finally:
            undo()


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign")


def plain(value: Any) -> Any:
    """Returns a constant as a float, and anything else as it is."""
    if ops.is_tensor(value) and not is_variable(value):
        return float(ops.convert_to_numpy(value))
    return float(value) if isinstance(value, numbers.Real) else value


def storable(value: Any) -> Any:
    """As in Keras 2, a file gets a function's current value, unless the function is registered.

    It becomes a schedule, because a number would give the loaded optimizer one more variable.
    """
    is_registered = any(value is each for each in keras.saving.get_custom_objects().values())
    if is_registered or isinstance(value, keras.Variable | LearningRateSchedule):
        return value
    now = ops.convert_to_numpy(ops.convert_to_tensor(value() if callable(value) else value))
    return ExponentialDecay(float(now), decay_steps=1, decay_rate=1.0)
