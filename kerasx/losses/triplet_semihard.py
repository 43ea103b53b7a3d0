"""The triplet loss with semi-hard mining."""

from typing import Any

from keras import ops

from kerasx.losses import _distances, _mining
from kerasx.losses._triplet import TripletLoss, serializable


@serializable
class TripletSemiHardLoss(TripletLoss):
    """The mean hinge over all ordered positive pairs, each with its semi-hard negative.

    That is the nearest negative that is farther from the anchor than the positive, or else the
    farthest negative. Anchors without a positive or a negative don't count. Sample weights scale
    their anchors' hinges.

    Examples:
        >>> loss = kerasx.losses.TripletSemiHardLoss(margin=2.0)
        >>> float(loss([0, 0, 1], [[0.0], [1.0], [2.5]]))
        1.0

    Args:
        margin: How much farther than the positive the negative should be.
        distance_metric: `"L2"`, `"squared-L2"`, `"angular"` (one less the cosine), or a function
            from the embeddings to the matrix of their distances.
        name: The loss's name.
        **kwargs: `reduction` and `dtype`, which have no effect, as in tensorflow-addons.

    Reference:
        Schroff et al. 2015, "FaceNet".
    """

    def __init__(
        self,
        margin: Any = 1.0,
        distance_metric: _distances.Metric = "L2",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(margin, distance_metric, name or "triplet_semihard", **kwargs)

    def anchor_terms(self, labels: Any, embeddings: Any, margin: Any) -> tuple[Any, Any]:
        distances = _distances.pairwise(embeddings, self.distance_metric)
        classes = _mining.Classes.of(labels)
        fixed_margin = margin if isinstance(margin, float) else ops.stop_gradient(margin)
        found = _mining.semihard(ops.stop_gradient(distances), labels, classes, fixed_margin)
        coefficients, hinges = map(ops.stop_gradient, found)
        linear = ops.sum(coefficients * distances, axis=1)
        if not isinstance(margin, float):
            linear += margin * ops.sum(ops.relu(coefficients), axis=1)
        # The sum has the hinges' value, which rounds less, and the linear form's gradient.
        return hinges + (linear - ops.stop_gradient(linear)), classes.positives


@serializable
def triplet_semihard_loss(
    y_true: Any, y_pred: Any, margin: Any = 1.0, distance_metric: _distances.Metric = "L2"
) -> Any:
    """`TripletSemiHardLoss` as a function.

    Examples:
        >>> float(kerasx.losses.triplet_semihard_loss([0, 0, 1], [[0.0], [1.0], [2.5]]))
        0.25

    Args:
        y_true: Class numbers, of shape `(batch,)` or `(batch, 1)`.
        y_pred: Embeddings, of shape `(batch, width)`.
        margin: As in the class.
        distance_metric: As in the class.

    Returns:
        A scalar, in float32 at least.
    """
    return TripletSemiHardLoss(margin, distance_metric)(y_true, y_pred)
