"""Scores of a confusion matrix that discount the agreement which chance would give."""

from typing import Any

from keras import ops

from kerasx._messages import check_choice, check_int
from kerasx._model._arrays import widened
from kerasx.addons._inputs import class_gaps, ratio
from kerasx.addons.metrics._base import Tally, weights_like
from kerasx.losses._triplet import serializable


class _Agreement(Tally):
    regression = False

    def __init__(self, num_classes: int, name: str, dtype: Any) -> None:
        super().__init__(name, dtype)
        self.num_classes = num_classes
        self._size = max(num_classes, 2)
        self.conf_mtx = self._zeros("conf_mtx", (self._size, self._size))

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        predicted, size = self._predicted(widened(y_pred)), self._size
        labels = widened(y_true)
        if len(labels.shape) == len(predicted.shape) + 1:
            labels = labels[..., 0] if labels.shape[-1] == 1 else self._largest("y_true", labels)
        if len(labels.shape) != len(predicted.shape):
            raise ValueError(
                "`y_true` must have a class, or a one-hot row, for each prediction. Received: "
                f"shape {tuple(labels.shape)} for predictions of shape {tuple(predicted.shape)}"
            )
        weights = weights_like(ops.cast(predicted, self.dtype), sample_weight, y_pred)
        labels, predicted = ops.cast(labels, "int32"), ops.cast(predicted, "int32")
        is_known = (labels >= 0) & (labels < size) & (predicted >= 0) & (predicted < size)
        # A compiled step can't raise, so a class that doesn't exist makes the result NaN.
        weights = ops.where(is_known | (weights == 0), weights, float("nan"))
        cells = ops.reshape(ops.where(is_known, labels * size + predicted, 0), (-1,))
        counts = ops.segment_sum(ops.reshape(weights, (-1,)), cells, size * size)
        self._add(self.conf_mtx, ops.reshape(counts, (size, size)))

    def _predicted(self, outputs: Any) -> Any:
        has_columns = len(outputs.shape) > 1
        if has_columns and outputs.shape[-1] != 1:
            return self._largest("y_pred", outputs)
        values = outputs[..., 0] if has_columns else outputs
        if self._size == 2:
            return values > 0.5
        if self.regression:
            return ops.minimum(ops.round(ops.abs(values)), self._size - 1)
        if has_columns:
            raise ValueError(
                f"`y_pred` must have a column for each of the {self._size} classes, unless it is "
                f"`CohenKappa`'s with `regression=True`. Received: shape {tuple(outputs.shape)}"
            )
        return values

    def _largest(self, name: str, rows: Any) -> Any:
        if rows.shape[-1] not in (self._size, None):
            raise ValueError(
                f"`{name}` must have `num_classes={self.num_classes}` columns. "
                f"Received: shape {tuple(rows.shape)}"
            )
        return ops.argmax(rows, axis=-1)

    def _shares(self) -> tuple[Any, Any, Any]:
        """The matrix as shares of the whole, and those of the labels and of the predictions."""
        shares = ratio(self.conf_mtx.value, ops.sum(self.conf_mtx))
        return shares, ops.sum(shares, axis=1), ops.sum(shares, axis=0)

    def _off_diagonal(self, matrix: Any, weightage: str | None = None) -> Any:
        return ops.sum(matrix * class_gaps(self._size, weightage, self.dtype))


@serializable
class CohenKappa(_Agreement):
    """1 for full agreement of labels and predictions, and 0 for that of chance or for one class.

    Examples:
        >>> kappa = tfa.metrics.CohenKappa(num_classes=3, sparse_labels=True)
        >>> round(float(kappa([0, 1, 2, 2], [0, 1, 2, 1])), 3)
        0.636

    Args:
        num_classes: With two, a prediction may be one probability.
        name: The metric's name.
        weightage: For ordered classes, `"linear"` or `"quadratic"`.
        sparse_labels: Whether the labels are class numbers. Their shape tells that too.
        regression: Whether a prediction is one number, which is rounded to a class.
        dtype: That of the counts.

    Reference:
        Cohen 1968, "Weighted kappa".
    """

    _SETTINGS = ("num_classes", "weightage", "sparse_labels", "regression")

    def __init__(
        self,
        num_classes: int,
        name: str = "cohen_kappa",
        weightage: str | None = None,
        sparse_labels: bool = False,
        regression: bool = False,
        dtype: Any = None,
    ) -> None:
        check_choice("weightage", weightage, (None, "linear", "quadratic"))
        super().__init__(check_int("num_classes", num_classes, 2), name, dtype)
        self.weightage, self.sparse_labels, self.regression = weightage, sparse_labels, regression

    def result(self) -> Any:
        shares, labels, predictions = self._shares()
        expected = self._off_diagonal(ops.outer(labels, predictions), self.weightage)
        return ratio(expected - self._off_diagonal(shares, self.weightage), expected)


@serializable
class MatthewsCorrelationCoefficient(_Agreement):
    """The correlation of labels and predicted classes, from -1 to 1.

    Labels are one-hot or class numbers. With one or two classes, a prediction may be one
    probability.

    Examples:
        >>> mcc = tfa.metrics.MatthewsCorrelationCoefficient(num_classes=2)
        >>> round(float(mcc([0, 1, 1, 1], [[0.2], [0.9], [0.8], [0.1]])), 3)
        0.577

    Reference:
        Gorodkin 2004, "Comparing two K-category assignments by a K-category correlation
        coefficient".
    """

    _SETTINGS = ("num_classes",)

    def __init__(
        self, num_classes: int, name: str = "MatthewsCorrelationCoefficient", dtype: Any = None
    ) -> None:
        super().__init__(check_int("num_classes", num_classes), name, dtype)

    def result(self) -> Any:
        shares, labels, predictions = self._shares()
        # Sums of the errors keep their digits where one class has nearly all the rows.
        covariance = self._off_diagonal(ops.outer(labels, predictions) - shares)
        spreads = [self._off_diagonal(ops.outer(each, each)) for each in (labels, predictions)]
        return ratio(covariance, ops.sqrt(spreads[0] * spreads[1]))
