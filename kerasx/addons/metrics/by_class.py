"""Scores of the hits and misses in each class, for one-hot or multi-hot labels."""

from typing import Any, ClassVar

from keras import ops

from kerasx._messages import check_choice, check_int, check_number, check_positive, warn
from kerasx.addons._inputs import paired, ratio
from kerasx.addons.metrics._base import Tally, decisions, weights_like
from kerasx.losses._triplet import serializable


class _Outcomes(Tally):
    def __init__(
        self, num_classes: int, threshold: float | None, name: str, dtype: Any, pooled: bool = False
    ) -> None:
        super().__init__(name, dtype)
        self.num_classes = check_int("num_classes", num_classes)
        self.threshold = None if threshold is None else check_number("threshold", threshold, 0, 1)
        self._is_pooled, shape = pooled, () if pooled else (self.num_classes,)
        self.true_positives = self._zeros("true_positives", shape)
        self.false_positives = self._zeros("false_positives", shape)
        self.false_negatives = self._zeros("false_negatives", shape)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        labels, chances = paired(y_true, y_pred)
        if len(chances.shape) == 1:
            labels, chances = labels[:, None], chances[:, None]
        if not self._is_pooled and chances.shape[-1] not in (self.num_classes, None):
            raise ValueError(
                f"`y_pred` must have `num_classes={self.num_classes}` columns. "
                f"Received: shape {tuple(chances.shape)}"
            )
        if chances.shape[-1] == 1 and self.threshold is None:
            warn(f"{self.name} takes every row of one column for positive. Pass `threshold=0.5`.")
        weights = weights_like(labels, sample_weight, y_pred)
        chosen = decisions(chances, self.threshold)
        self._count(labels * weights, (1 - labels) * weights, chosen)

    def _count(self, positives: Any, negatives: Any, chosen: Any) -> None:
        self._add_up(self.true_positives, positives * chosen)
        self._add_up(self.false_positives, negatives * chosen)
        self._add_up(self.false_negatives, positives * (1 - chosen))

    def _add_up(self, variable: Any, cells: Any) -> None:
        axes = tuple(range(len(cells.shape) - len(variable.shape)))
        self._add(variable, ops.sum(cells, axis=axes))


@serializable
class FBetaScore(_Outcomes):
    """The harmonic mean of precision and recall, in which recall counts `beta` times as much.

    Examples:
        >>> score = tfa.metrics.FBetaScore(num_classes=1, average="micro", beta=2.0, threshold=0.5)
        >>> round(float(score([1, 1, 0], [[0.9], [0.1], [0.2]])), 3)
        0.556

    Args:
        num_classes: The width of the labels.
        average: None for each class's score, `"macro"` for their mean, `"weighted"` for their mean
            by their numbers of labels, or `"micro"` for one score of all classes' counts.
        beta: The weight of recall.
        threshold: A prediction above it is positive. With None, each row's largest is.
        name: The metric's name.
        dtype: That of the counts.
    """

    _SETTINGS: ClassVar[tuple[str, ...]] = ("num_classes", "average", "beta", "threshold")

    def __init__(
        self,
        num_classes: int,
        average: str | None = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str = "fbeta_score",
        dtype: Any = None,
    ) -> None:
        check_choice("average", average, (None, "micro", "macro", "weighted"))
        super().__init__(num_classes, threshold, name, dtype, pooled=average == "micro")
        self.average, self.beta = average, check_positive("beta", beta)

    def result(self) -> Any:
        hits = self.true_positives * (1 + self.beta**2)
        scores = ratio(
            hits, hits + self.false_negatives * self.beta**2 + self.false_positives.value
        )
        if self.average == "weighted":
            sizes = self.true_positives + self.false_negatives
            return ratio(ops.sum(scores * sizes), ops.sum(sizes))
        return ops.mean(scores) if self.average else scores


@serializable
class F1Score(FBetaScore):
    """`FBetaScore` with `beta=1`.

    Examples:
        >>> score = tfa.metrics.F1Score(num_classes=2, average="macro")
        >>> round(float(score([[1, 0], [0, 1]], [[0.9, 0.1], [0.6, 0.4]])), 3)
        0.333
    """

    _SETTINGS = ("num_classes", "average", "threshold")

    def __init__(
        self,
        num_classes: int,
        average: str | None = None,
        threshold: float | None = None,
        name: str = "f1_score",
        dtype: Any = None,
    ) -> None:
        super().__init__(num_classes, average, 1.0, threshold, name, dtype)


@serializable
class MultiLabelConfusionMatrix(_Outcomes):
    """For each class, `[[true negatives, false positives], [false negatives, true positives]]`.

    A prediction above `threshold` is positive. With None, each row's largest is.

    Examples:
        >>> matrix = tfa.metrics.MultiLabelConfusionMatrix(num_classes=1)
        >>> keras.ops.convert_to_numpy(matrix([1, 1, 0], [[0.9], [0.1], [0.2]])).tolist()
        [[[1.0, 0.0], [1.0, 1.0]]]
    """

    _SETTINGS = ("num_classes", "threshold")

    def __init__(
        self,
        num_classes: int,
        name: str = "Multilabel_confusion_matrix",
        dtype: Any = None,
        *,
        threshold: float | None = 0.5,
    ) -> None:
        super().__init__(num_classes, threshold, name, dtype)
        self.true_negatives = self._zeros("true_negatives", (self.num_classes,))

    def _count(self, positives: Any, negatives: Any, chosen: Any) -> None:
        super()._count(positives, negatives, chosen)
        self._add_up(self.true_negatives, negatives * (1 - chosen))

    def result(self) -> Any:
        cells = self.true_negatives, self.false_positives, self.false_negatives, self.true_positives
        return ops.reshape(ops.stack([each.value for each in cells], axis=1), (-1, 2, 2))
