"""The triplet loss with batch-hard mining."""

from typing import Any

from keras import ops

from kerasx.losses import _distances
from kerasx.losses._triplet import TripletLoss, serializable

_FAR = 2.0**126


@serializable
class TripletHardLoss(TripletLoss):
    """The mean hinge over the anchors, each with its farthest positive and its nearest negative.

    Anchors without a positive or a negative don't count. Sample weights scale their hinges.

    Examples:
        >>> loss = kerasx.losses.TripletHardLoss(margin=2.0)
        >>> float(loss([0, 0, 1], [[0.0], [1.0], [2.5]]))
        1.0

    Args:
        margin: How much farther than the positive the negative should be.
        soft: Whether to use a softplus, which has no margin, in place of the hinge.
        distance_metric: `"L2"`, `"squared-L2"`, `"angular"` (one less the cosine), or a function
            from the embeddings to the matrix of their distances.
        name: The loss's name.
        **kwargs: `reduction` and `dtype`, which have no effect, as in tensorflow-addons.

    Reference:
        Hermans et al. 2017, "In Defense of the Triplet Loss for Person Re-Identification".
    """

    def __init__(
        self,
        margin: Any = 1.0,
        soft: bool = False,
        distance_metric: _distances.Metric = "L2",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(margin, distance_metric, name or "triplet_hard", **kwargs)
        if soft not in (True, False):
            raise ValueError(f"`soft` must be True or False. Received: soft={soft!r}")
        self.soft = bool(soft)

    def anchor_terms(self, labels: Any, embeddings: Any, margin: Any) -> tuple[Any, Any]:
        matrix = _distances.ordering(embeddings, self.distance_metric)
        same = ops.cast(labels[:, None] == labels[None, :], matrix.dtype)
        sizes = ops.sum(same, axis=1)
        counts = (sizes > 1) & (sizes < ops.cast(ops.shape(labels)[0], sizes.dtype))
        # Adding an offset is quicker than masking, most of all in the gradient.
        offset = same * _FAR
        negative = ops.min(matrix + offset, axis=1)
        # Only under a custom metric can a row be farther from itself than from a positive.
        if callable(self.distance_metric):
            rows = ops.arange(ops.shape(labels)[0], dtype="int32")
            offset = ops.where(rows[:, None] == rows[None, :], 0, offset)
        positive = ops.max(matrix + (offset - _FAR), axis=1)
        positive, negative = (
            _distances.finish(ops.where(counts, each, 0), self.distance_metric)
            for each in (positive, negative)
        )
        gap = positive - negative
        # This is `relu`, but with the gradient at zero that addons has.
        terms = ops.softplus(gap) if self.soft else ops.where(gap + margin < 0, 0, gap + margin)
        # Not every backend's `max` passes NaN on.
        poison = ops.sum(ops.stop_gradient(embeddings) * 0, axis=1)
        return ops.where(counts, terms, 0) + poison, ops.cast(counts, "int32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "soft": self.soft}


@serializable
def triplet_hard_loss(
    y_true: Any,
    y_pred: Any,
    margin: Any = 1.0,
    soft: bool = False,
    distance_metric: _distances.Metric = "L2",
) -> Any:
    """`TripletHardLoss` as a function.

    Examples:
        >>> float(kerasx.losses.triplet_hard_loss([0, 0, 1], [[0.0], [1.0], [2.5]]))
        0.25

    Args:
        y_true: Class numbers, of shape `(batch,)` or `(batch, 1)`.
        y_pred: Embeddings, of shape `(batch, width)`.
        margin: As in the class.
        soft: As in the class.
        distance_metric: As in the class.

    Returns:
        A scalar, in float32 at least.
    """
    return TripletHardLoss(margin, soft, distance_metric)(y_true, y_pred)
