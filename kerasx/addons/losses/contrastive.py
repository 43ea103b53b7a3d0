"""The loss of a Siamese network."""

from typing import Any

from keras import ops

from kerasx.addons._inputs import paired
from kerasx.addons.losses._base import AddonsLoss
from kerasx.losses._triplet import serializable


@serializable
class ContrastiveLoss(AddonsLoss):
    """Pulls the pairs labelled 1 together, and pushes the others `margin` apart.

    The predictions are the pairs' distances.

    Examples:
        >>> float(tfa.losses.ContrastiveLoss()([1, 0], [0.5, 0.5]))
        0.25

    Reference:
        Hadsell et al. 2006, "Dimensionality Reduction by Learning an Invariant Mapping".
    """

    def __init__(
        self,
        margin: Any = 1.0,
        reduction: str | None = "sum_over_batch_size",
        name: str = "contrastive_loss",
    ) -> None:
        super().__init__(contrastive_loss, reduction, name, margin=margin)


@serializable
def contrastive_loss(y_true: Any, y_pred: Any, margin: Any = 1.0) -> Any:
    """`ContrastiveLoss` as a function, with a value for each pair.

    Examples:
        >>> float(tfa.losses.contrastive_loss([1, 0], [0.5, 2.0])[1])
        0.0
    """
    is_alike, distances = paired(y_true, y_pred)
    shortfall = ops.relu(margin - distances)
    return is_alike * distances * distances + (1 - is_alike) * shortfall * shortfall
