"""The loss of quantile regression."""

from typing import Any

import numpy as np
from keras import ops

from kerasx.addons._inputs import paired
from kerasx.addons.losses._base import AddonsLoss
from kerasx.losses._triplet import serializable


@serializable
class PinballLoss(AddonsLoss):
    """Is least where the prediction is the labels' quantile `tau`: a number, or one a column.

    Examples:
        >>> float(tfa.losses.PinballLoss(tau=0.25)([4.0], [[0.0]]))
        1.0

    Reference:
        Koenker and Bassett 1978, "Regression Quantiles".
    """

    def __init__(
        self, tau: Any = 0.5, reduction: str | None = "auto", name: str = "pinball_loss"
    ) -> None:
        if not ops.is_tensor(tau) and not np.all(np.abs(np.asarray(tau) - 0.5) <= 0.5):
            raise ValueError(f"`tau` must be between 0 and 1. Received: tau={tau!r}")
        super().__init__(pinball_loss, reduction, name, tau=tau)


@serializable
def pinball_loss(y_true: Any, y_pred: Any, tau: Any = 0.5) -> Any:
    """`PinballLoss` as a function, with a value for each row.

    Examples:
        >>> float(tfa.losses.pinball_loss([[0.0]], [[4.0]], tau=0.25)[0])
        3.0
    """
    labels, predictions = paired(y_true, y_pred, may_broadcast=True)
    tau = ops.expand_dims(ops.convert_to_tensor(tau, labels.dtype), 0)
    errors = labels - predictions
    return ops.mean(errors * (tau - ops.cast(errors < 0, errors.dtype)), axis=-1)
