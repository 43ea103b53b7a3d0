"""The N-pair losses, whose predictions are the similarities of all anchors to all positives."""

from typing import Any

from keras import ops

from kerasx._model._arrays import widened
from kerasx.addons._inputs import ratio
from kerasx.addons.losses._base import BatchLoss, row_weights
from kerasx.losses._triplet import serializable


@serializable
class NpairsLoss(BatchLoss):
    """The cross-entropy with which each anchor picks the positives of its class.

    `y_true` has a class number for each pair, and `y_pred` is `anchors @ positives.T`.

    Examples:
        >>> round(float(tfa.losses.NpairsLoss()([0, 1], np.zeros((2, 2)))), 3)
        0.693

    Reference:
        Sohn 2016, "Improved Deep Metric Learning with Multi-class N-pair Loss Objective".
    """

    def __init__(self, name: str = "npairs_loss", reduction: str | None = "none") -> None:
        super().__init__(npairs_loss, reduction, name)


@serializable
class NpairsMultilabelLoss(BatchLoss):
    """`NpairsLoss` for multi-hot labels: a positive counts by the labels that it shares.

    Examples:
        >>> round(float(tfa.losses.NpairsMultilabelLoss()(np.eye(2), np.zeros((2, 2)))), 3)
        0.693
    """

    def __init__(
        self, name: str = "npairs_multilabel_loss", reduction: str | None = "none"
    ) -> None:
        super().__init__(npairs_multilabel_loss, reduction, name)


@serializable
def npairs_loss(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Any:
    """`NpairsLoss` as a function.

    Examples:
        >>> round(float(tfa.losses.npairs_loss([0, 1], 20 * np.eye(2))), 3)
        0.0
    """
    labels = ops.reshape(ops.convert_to_tensor(y_true), (-1,))
    return _cross_entropy(labels[:, None] == labels[None, :], y_pred, sample_weight)


@serializable
def npairs_multilabel_loss(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Any:
    """`NpairsMultilabelLoss` as a function.

    Examples:
        >>> round(float(tfa.losses.npairs_multilabel_loss(np.eye(2), 20 * np.eye(2))), 3)
        0.0
    """
    labels = widened(ops.convert_to_tensor(y_true, sparse=False))
    return _cross_entropy(labels @ ops.transpose(labels), y_pred, sample_weight)


def _cross_entropy(kinship: Any, similarities: Any, sample_weight: Any) -> Any:
    logits = widened(similarities)
    if len(logits.shape) != 2 or len({*logits.shape, *kinship.shape} - {None}) > 1:
        raise ValueError(
            "`y_pred` must be the similarities `anchors @ positives.T`, with a row and a column "
            f"for each of the {kinship.shape[0]} labels. Received: shape {tuple(logits.shape)}"
        )
    kinship = ops.cast(kinship, logits.dtype)
    surprise = -ops.sum(kinship * ops.log_softmax(logits), axis=1, keepdims=True)
    terms = ratio(surprise, ops.sum(kinship, axis=1, keepdims=True))
    return ops.mean(terms * row_weights(sample_weight, terms.dtype))
