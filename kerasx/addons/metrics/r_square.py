"""The coefficient of determination."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_choice, check_int
from kerasx.addons._inputs import paired, ratio
from kerasx.addons.metrics._base import Tally, weights_like
from kerasx.losses._triplet import serializable


@serializable
class RSquare(Tally):
    """The share of the labels' variance that the predictions explain.

    Examples:
        >>> float(tfa.metrics.RSquare()([1.0, 2.0, 3.0], [[1.0], [2.0], [4.0]]))
        0.5

    Args:
        name: The metric's name.
        dtype: That of the sums.
        multioutput: `"raw_values"` for each output's score, `"uniform_average"` for their mean, or
            `"variance_weighted"`.
        num_regressors: With more than 0, the score is adjusted for that many inputs.
        y_shape: It has no effect, and is here for the scripts that older addons made pass it.
    """

    _SETTINGS = ("multioutput", "num_regressors")

    def __init__(
        self,
        name: str = "r_square",
        dtype: Any = None,
        multioutput: str = "uniform_average",
        num_regressors: int = 0,
        y_shape: Any = None,
    ) -> None:
        choices = ("raw_values", "uniform_average", "variance_weighted")
        check_choice("multioutput", multioutput, choices)
        super().__init__(name, dtype)
        self.multioutput = multioutput
        self.num_regressors = check_int("num_regressors", num_regressors, 0)
        self.num_samples = self._zeros("num_samples")
        # Each output has four sums: of the weights, labels, squared labels and squared errors.
        self.sums: keras.Variable | None = None

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        labels, predictions = paired(y_true, y_pred)
        if self.sums is None:
            self.sums = self._zeros("sums", (4, *predictions.shape[1:]))
        weights, errors = weights_like(labels, sample_weight, y_pred), labels - predictions
        weighted = weights * labels
        parts = [weights, weighted, weighted * labels, weights * errors * errors]
        self._add(self.sums, ops.stack([ops.sum(each, axis=0) for each in parts]))
        self._add(self.num_samples, ops.sum(ops.ones_like(labels)))

    def result(self) -> Any:
        if self.sums is None:
            return ops.zeros((), self.dtype)
        count, total, squares, errors = ops.unstack(self.sums.value, 4)
        spread = squares - total * ratio(total, count)
        # Constant labels score 1 if they are met, and else 0, as in scikit-learn.
        scores = ops.where((spread <= 0) & (errors > 0), 0, 1 - ratio(errors, spread))
        if self.multioutput != "raw_values":
            # An output that was always masked has no score.
            weights = ops.sign(count) if self.multioutput == "uniform_average" else spread
            scores = ratio(ops.sum(scores * weights), ops.sum(weights))
        if not self.num_regressors:
            return scores
        freedom = self.num_samples - (self.num_regressors + 1)
        adjusted = 1 - (1 - scores) * ratio(self.num_samples - 1, freedom)
        return ops.where(freedom > 0, adjusted, scores)
