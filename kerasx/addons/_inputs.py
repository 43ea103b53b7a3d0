"""Checks and helpers that the losses and the metrics share."""

from typing import Any

from keras import ops

from kerasx import _keras
from kerasx._model._arrays import widened


def paired(y_true: Any, y_pred: Any, may_broadcast: bool = False) -> tuple[Any, Any]:
    """Labels and predictions as floats of one shape.

    With `may_broadcast`, one column of labels may serve several columns of predictions.
    """
    y_pred = widened(y_pred)
    y_true = ops.cast(ops.convert_to_tensor(y_true), y_pred.dtype)
    shapes = tuple(y_true.shape), tuple(y_pred.shape)
    if may_broadcast and len(y_true.shape) == len(y_pred.shape) - 1:
        y_true = ops.expand_dims(y_true, -1)
    y_true, y_pred = _keras.match_ranks(y_true, y_pred)
    sizes = list(zip(y_true.shape, y_pred.shape, strict=False))
    if may_broadcast and tuple(y_true.shape[-1:]) == (1,):
        sizes = sizes[:-1]
    if len(y_true.shape) != len(y_pred.shape) or any(len({*each} - {None}) > 1 for each in sizes):
        raise ValueError(
            "`y_true` and `y_pred` must have one shape, so class numbers must be made one-hot. "
            f"Received: shapes {shapes[0]} and {shapes[1]}"
        )
    return y_true, y_pred


def ratio(numerator: Any, denominator: Any) -> Any:
    """Divides, giving zero and a finite gradient on every backend where the denominator is zero."""
    is_zero = denominator == 0
    return ops.where(is_zero, 0, numerator / ops.where(is_zero, 1, denominator))


def class_gaps(num_classes: int, weightage: str | None, dtype: Any) -> Any:
    """The matrix of what it costs to take one class for another, in a weighted kappa."""
    numbers = ops.arange(num_classes, dtype=dtype)
    gaps = ops.abs(numbers[:, None] - numbers[None, :])
    if weightage is None:
        return ops.minimum(gaps, 1)
    return gaps if weightage == "linear" else gaps * gaps
