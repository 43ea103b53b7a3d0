"""Cohen's weighted kappa as a loss."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_choice, check_int
from kerasx.addons._inputs import class_gaps, paired, ratio
from kerasx.addons.losses._base import BatchLoss, row_weights
from kerasx.losses._triplet import serializable


@serializable
class WeightedKappaLoss(BatchLoss):
    """`log(1 - kappa)` of a batch, for ordered classes, from one-hot labels and probabilities.

    Examples:
        >>> loss = tfa.losses.WeightedKappaLoss(num_classes=2)
        >>> round(float(loss([[1, 0], [0, 1]], [[0.75, 0.25], [0.25, 0.75]])), 3)
        -0.693

    Args:
        num_classes: The width of the labels.
        weightage: Whether an error costs its distance (`"linear"`) or its square (`"quadratic"`).
        name: The loss's name.
        epsilon: It is added within the logarithm.
        reduction: It has no effect, as the loss is one number for a batch.

    Reference:
        de la Torre et al. 2018, "Weighted kappa loss function for multi-class classification of
        ordinal data in deep learning".
    """

    def __init__(
        self,
        num_classes: int,
        weightage: str = "quadratic",
        name: str = "cohen_kappa_loss",
        epsilon: float | None = 1e-6,
        reduction: str | None = "none",
    ) -> None:
        check_choice("weightage", weightage, ("linear", "quadratic"))
        self.num_classes, self.weightage = check_int("num_classes", num_classes, 2), weightage
        self.epsilon = epsilon or keras.backend.epsilon()
        settings = {"num_classes": num_classes, "weightage": weightage, "epsilon": self.epsilon}
        super().__init__(_log_disagreement, reduction, name, **settings)


def _log_disagreement(
    y_true: Any,
    y_pred: Any,
    num_classes: int,
    weightage: str,
    epsilon: float,
    sample_weight: Any = None,
) -> Any:
    labels, chances = paired(y_true, y_pred)
    if tuple(chances.shape[1:]) not in ((num_classes,), (None,)):
        raise ValueError(
            f"`y_pred` must have shape (batch, {num_classes}). Received: {tuple(chances.shape)}"
        )
    numbers = ops.arange(num_classes, dtype=labels.dtype)
    gaps = ops.sum(labels * numbers, axis=1, keepdims=True) - numbers
    weights = row_weights(sample_weight, labels.dtype) * ops.ones_like(labels[:, :1])
    labels, chances = labels * weights, chances * weights
    observed = ops.sum((ops.abs(gaps) if weightage == "linear" else gaps * gaps) * chances)
    by_chance = ratio(ops.outer(ops.sum(labels, 0), ops.sum(chances, 0)), ops.sum(weights))
    expected = ops.sum(by_chance * class_gaps(num_classes, weightage, labels.dtype))
    return ops.log(ratio(observed, expected) + epsilon)
