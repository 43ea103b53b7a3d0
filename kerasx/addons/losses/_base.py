"""A function with its settings as a `Loss`, which reduces as Keras 2 did."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx import _keras


class AddonsLoss(keras.Loss):
    def __init__(
        self, function: Callable[..., Any], reduction: str | None, name: str | None, **settings: Any
    ) -> None:
        reduction = "sum_over_batch_size" if reduction == "auto" else reduction
        super().__init__(name=name, reduction=reduction)
        self._function, self._settings = function, settings

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        values = super().__call__(y_true, y_pred, sample_weight)
        if self.reduction not in (None, "none") or not _keras.is_called_as_compiled_loss(self):
            return values
        # Keras 2's `fit` logged the mean of unreduced values, and descended their sum. JAX and
        # PyTorch need one scalar, so the result has the mean's value and the sum's gradient.
        total = ops.sum(values)
        mean = _keras.divided(ops.mean(ops.stop_gradient(values)))
        return mean + (total - ops.stop_gradient(total))

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self._function(y_true, y_pred, **self._settings)

    def get_config(self) -> dict[str, Any]:
        settings = {name: _plain(value) for name, value in self._settings.items()}
        return {**super().get_config(), **settings}


class BatchLoss(AddonsLoss):
    """One value for a batch, whose function takes the rows' weights as `sample_weight`."""

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        value = self._function(y_true, y_pred, sample_weight=sample_weight, **self._settings)
        return _keras.divided(value)


def row_weights(sample_weight: Any, dtype: Any) -> Any:
    """Returns the sample weights as a column."""
    weights = ops.convert_to_tensor(1.0 if sample_weight is None else sample_weight)
    return ops.reshape(ops.cast(weights, dtype), (-1, 1))


def _plain(value: Any) -> Any:
    is_tensor = ops.is_tensor(value) or isinstance(value, keras.Variable)
    return np.asarray(ops.convert_to_numpy(value) if is_tensor else value).tolist()
