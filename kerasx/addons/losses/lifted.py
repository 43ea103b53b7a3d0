"""The lifted structured loss."""

from typing import Any

from keras import ops

from kerasx.losses import _distances
from kerasx.losses._triplet import TripletLoss, serializable

_NEVER = -1e30


@serializable
class LiftedStructLoss(TripletLoss):
    """Sets each positive pair against a soft minimum of the distances to both its rows' negatives.

    It takes labels, embeddings and sample weights as the triplet losses do, and needs memory
    quadratic in the batch.

    Examples:
        >>> round(float(tfa.losses.LiftedStructLoss()([0, 0, 1], [[0.0], [2.0], [1.0]])), 3)
        3.627

    Reference:
        Song et al. 2016, "Deep Metric Learning via Lifted Structured Feature Embedding".
    """

    def __init__(self, margin: Any = 1.0, name: str | None = None, **kwargs: Any) -> None:
        kwargs = {"distance_metric": "L2", **kwargs}
        super().__init__(margin, name=name or "lifted_struct_loss", **kwargs)

    def anchor_terms(self, labels: Any, embeddings: Any, margin: Any) -> tuple[Any, Any]:
        distances = _distances.pairwise(embeddings, self.distance_metric)
        same = labels[:, None] == labels[None, :]
        pushes = ops.logsumexp(ops.where(same, _NEVER, margin - distances), axis=1)
        both = pushes[:, None] + ops.softplus(pushes[None, :] - pushes[:, None])
        rows = ops.arange(ops.shape(labels)[0], dtype="int32")
        is_pair = ops.cast(same & (rows[:, None] != rows[None, :]), distances.dtype)
        hinges = ops.relu(both + distances) * is_pair
        return ops.sum(hinges * hinges, axis=1) / 2, ops.sum(is_pair, axis=1)


@serializable
def lifted_struct_loss(labels: Any, embeddings: Any, margin: Any = 1.0) -> Any:
    """`LiftedStructLoss` as a function.

    Examples:
        >>> float(tfa.losses.lifted_struct_loss([0, 0, 1], [[0.0], [1.0], [9.0]]))
        0.0
    """
    return LiftedStructLoss(margin)(labels, embeddings)
