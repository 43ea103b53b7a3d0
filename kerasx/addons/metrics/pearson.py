"""The linear correlation of labels and predictions."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._messages import check_int
from kerasx.addons._inputs import paired, ratio
from kerasx.addons.metrics._base import Tally, weights_like
from kerasx.losses._triplet import serializable


@serializable
class PearsonsCorrelation(Tally):
    """Pearson's correlation over all the values seen. Keras's own is a mean over each row's.

    As in addons, each value is first clipped to its range, and moved to the middle of its bin. So
    the ranges must cover the data.

    Examples:
        >>> pearson = tfa.metrics.PearsonsCorrelation(0, 10, 0, 10)
        >>> round(float(pearson([1.0, 5.0, 9.0], [[8.0], [5.0], [2.0]])), 2)
        -1.0

    Args:
        actual_min: The lower end of the labels' range.
        actual_max: Its upper end.
        preds_min: The lower end of the predictions' range.
        preds_max: Its upper end.
        actual_cutpoints: The number of bin edges in the labels' range.
        preds_cutpoints: That in the predictions' range.
        name: The metric's name.
        dtype: That of the sums.
    """

    _SETTINGS = (
        *("actual_min", "actual_max", "actual_cutpoints"),
        *("preds_min", "preds_max", "preds_cutpoints"),
    )

    def __init__(
        self,
        actual_min: float = 0.0,
        actual_max: float = 1.0,
        preds_min: float = 0.0,
        preds_max: float = 1.0,
        actual_cutpoints: int = 100,
        preds_cutpoints: int = 100,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name or "pearsons_correlation", dtype)
        self.actual_min, self.actual_max = float(actual_min), float(actual_max)
        self.preds_min, self.preds_max = float(preds_min), float(preds_max)
        self.actual_cutpoints, self.preds_cutpoints = actual_cutpoints, preds_cutpoints
        self._label_edges = _inner_edges("actual", actual_min, actual_max, actual_cutpoints)
        self._prediction_edges = _inner_edges("preds", preds_min, preds_max, preds_cutpoints)
        # The matrix has the sums of all products of 1, the label's bin and the prediction's bin.
        self.products = self._zeros("products", (3, 3))

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        labels, predictions = paired(y_true, y_pred)
        weights = ops.reshape(weights_like(labels, sample_weight, y_pred), (-1,))
        bins = _bins(labels, self._label_edges), _bins(predictions, self._prediction_edges)
        rows = ops.cast(ops.stack([ops.ones_like(bins[0]), *bins]), weights.dtype)
        # A matrix product would lose digits on a GPU.
        self._add(self.products, ops.sum((rows * weights)[:, None] * rows[None], axis=2))

    def result(self) -> Any:
        means = ratio(self.products.value, self.products.value[0, 0])
        covariances = means - ops.outer(means[0], means[0])
        return ratio(covariances[1, 2], ops.sqrt(ops.relu(covariances[1, 1] * covariances[2, 2])))


def _inner_edges(prefix: str, low: float, high: float, count: int) -> np.ndarray:
    if not low < high:
        raise ValueError(f"`{prefix}_min` must be below `{prefix}_max`. Received: {low} and {high}")
    edges = np.linspace(low, high, check_int(f"{prefix}_cutpoints", count, 3))
    return edges[1:-1].astype(keras.backend.floatx())


def _bins(values: Any, edges: np.ndarray) -> Any:
    """Returns the number of each value's bin, counted from the middle bin.

    The bins are equally wide, so their numbers correlate as their middles do.
    """
    values = ops.reshape(values, (-1,))
    found = ops.searchsorted(ops.convert_to_tensor(edges, values.dtype), values, side="right")
    return ops.cast(found, "int32") - len(edges) // 2
