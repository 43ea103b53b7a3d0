"""The share of labels that are wrong."""

from typing import Any

from keras import ops

from kerasx import _keras
from kerasx._messages import check_choice
from kerasx.addons._inputs import paired, ratio
from kerasx.addons.metrics._base import Tally, decisions, weights_like
from kerasx.losses._triplet import serializable

_MODES = ("multiclass", "multilabel")


@serializable
class HammingLoss(Tally):
    """The share of wrong rows (`mode="multiclass"`), or of wrong labels (`"multilabel"`).

    A prediction above `threshold` is positive. With None, each row's largest is.

    Examples:
        >>> loss = tfa.metrics.HammingLoss("multilabel", threshold=0.5)
        >>> float(loss([[1, 1], [0, 1]], [[0.9, 0.2], [0.1, 0.8]]))
        0.25
    """

    _SETTINGS = ("mode", "threshold")

    def __init__(
        self,
        mode: str,
        name: str = "hamming_loss",
        threshold: float | None = None,
        dtype: Any = None,
    ) -> None:
        check_choice("mode", mode, _MODES)
        super().__init__(name, dtype)
        _keras.mark_lower_is_better(self)
        self.mode, self.threshold = mode, threshold
        self.total, self.count = self._zeros("total"), self._zeros("count")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        errors = hamming_loss_fn(y_true, y_pred, self.threshold, self.mode)
        weights = weights_like(errors, sample_weight, y_pred)
        self._add(self.total, ops.sum(errors * weights))
        self._add(self.count, ops.sum(weights))

    def result(self) -> Any:
        return ratio(self.total.value, self.count.value)


@serializable
def hamming_loss_fn(y_true: Any, y_pred: Any, threshold: float | None, mode: str) -> Any:
    """`HammingLoss` as a function, with a value for each row.

    Examples:
        >>> float(tfa.metrics.hamming_loss_fn([[0, 1]], [[0.7, 0.3]], None, "multiclass")[0])
        1.0
    """
    check_choice("mode", mode, _MODES)
    labels, chances = paired(y_true, y_pred)
    labels, chosen = ops.floor(labels), decisions(chances, threshold)
    if mode == "multiclass":
        return 1 - ops.sum(labels * chosen, axis=-1)
    return ops.mean(ops.cast(labels != chosen, chosen.dtype), axis=-1)


@serializable
def hamming_distance(actuals: Any, predictions: Any) -> Any:
    """The number of places in which two tensors differ, divided by their length.

    Examples:
        >>> float(tfa.metrics.hamming_distance([1, 1, 0, 0], [1, 0, 0, 0]))
        0.25
    """
    return ops.sum(ops.mean(ops.cast(ops.not_equal(*paired(actuals, predictions)), "float32"), 0))
