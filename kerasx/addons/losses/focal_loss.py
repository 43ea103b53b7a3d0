"""Cross-entropy that pays less heed to what is already classified well."""

import numbers
from typing import Any

import keras
from keras import ops

from kerasx._messages import check_number
from kerasx.addons._inputs import paired
from kerasx.addons.losses._base import AddonsLoss
from kerasx.losses._triplet import serializable


@serializable
class SigmoidFocalCrossEntropy(AddonsLoss):
    """The focal loss, summed over the classes. Keras's own takes their mean.

    Examples:
        >>> loss = tfa.losses.SigmoidFocalCrossEntropy(reduction="auto")
        >>> round(float(loss([[1.0], [0.0]], [[0.5], [0.5]])), 4)
        0.0866

    Args:
        from_logits: Whether the predictions are logits, and not probabilities.
        alpha: The weight of the positives; the negatives get `1 - alpha`. None weighs neither.
        gamma: The power of `1 - p` that scales each term.
        reduction: With `"none"`, `fit` logs the batch's mean and descends its sum, as it did.
        name: The loss's name.

    Reference:
        Lin et al. 2017, "Focal Loss for Dense Object Detection".
    """

    def __init__(
        self,
        from_logits: bool = False,
        alpha: Any = 0.25,
        gamma: Any = 2.0,
        reduction: str | None = "none",
        name: str = "sigmoid_focal_crossentropy",
    ) -> None:
        _check(gamma)
        settings = {"from_logits": from_logits, "alpha": alpha, "gamma": gamma}
        super().__init__(sigmoid_focal_crossentropy, reduction, name, **settings)


@serializable
def sigmoid_focal_crossentropy(
    y_true: Any, y_pred: Any, alpha: Any = 0.25, gamma: Any = 2.0, from_logits: bool = False
) -> Any:
    """`SigmoidFocalCrossEntropy` as a function, with a value for each row.

    Examples:
        >>> tuple(tfa.losses.sigmoid_focal_crossentropy([1, 0], [[0.9], [0.2]]).shape)
        (2,)
    """
    _check(gamma)
    labels, outputs = paired(y_true, y_pred)
    if from_logits:
        chances, terms = ops.sigmoid(outputs), ops.softplus(outputs) - labels * outputs
    else:
        tiny = keras.backend.epsilon()
        chances, safe = outputs, ops.clip(outputs, tiny, 1 - tiny)
        terms = -labels * ops.log(safe + tiny) - (1 - labels) * ops.log(1 - safe + tiny)
    if _is_set(alpha):
        alpha = ops.convert_to_tensor(alpha, outputs.dtype)
        terms = terms * (labels * alpha + (1 - labels) * (1 - alpha))
    if _is_set(gamma):
        misses = labels * (1 - chances) + (1 - labels) * chances
        is_square = isinstance(gamma, numbers.Real) and gamma == 2
        # A power below one has no gradient at zero.
        terms = terms * (misses * misses if is_square else ops.power(misses + 1e-30, gamma))
    return ops.sum(terms, axis=-1)


def _is_set(setting: Any) -> bool:
    return bool(setting) if isinstance(setting, numbers.Real | None) else True


def _check(gamma: Any) -> None:
    if isinstance(gamma, numbers.Real):
        check_number("gamma", gamma, 0)
