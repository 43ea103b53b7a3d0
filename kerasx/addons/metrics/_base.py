"""What the metrics share: sums as their state, weights with masks, and their configs."""

from typing import Any, ClassVar

import keras
from keras import ops

from kerasx import _keras


class Tally(keras.Metric):
    """A metric whose variables are plain sums, so those of several replicas can be added up."""

    # These attributes are the constructor's arguments, besides `name` and `dtype`.
    _SETTINGS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str | None, dtype: Any) -> None:
        super().__init__(name=name, dtype=dtype)
        _keras.mark_higher_is_better(self)

    def _zeros(self, name: str, shape: tuple[int, ...] = ()) -> keras.Variable:
        return self.add_variable(shape=shape, initializer="zeros", name=name)

    def _add(self, variable: keras.Variable, value: Any) -> None:
        variable.assign_add(ops.cast(ops.stop_gradient(value), self.dtype))

    def reset_states(self) -> None:
        """The name that `reset_state` had in Keras 2."""
        self.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._SETTINGS}}


def weights_like(values: Any, sample_weight: Any, y_pred: Any) -> Any:
    """A weight for each of `values`. What the mask of `y_pred` hides has none."""
    weights = ops.ones_like(values)
    for given in (sample_weight, _keras.get_mask(y_pred)):
        if given is None:
            continue
        given = ops.cast(ops.convert_to_tensor(given), weights.dtype)
        while len(given.shape) < len(weights.shape):
            given = ops.expand_dims(given, -1)
        weights = weights * (given if len(given.shape) == len(weights.shape) else given[..., 0])
    return weights


def decisions(chances: Any, threshold: float | None) -> Any:
    """Returns 1 for each chance above the threshold, and 0 for the others.

    Without a threshold, each row's largest chance gets the 1, unless the row is all zero.
    """
    if threshold is not None:
        return ops.cast(chances > threshold, chances.dtype)
    is_largest = chances >= ops.max(chances, axis=-1, keepdims=True)
    return ops.cast(is_largest & (ops.abs(chances) > 1e-12), chances.dtype)
