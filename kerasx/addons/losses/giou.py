"""The overlap of boxes as a loss."""

from typing import Any

from keras import ops

from kerasx._messages import check_choice
from kerasx._model._arrays import widened
from kerasx.addons._inputs import ratio
from kerasx.addons.losses._base import AddonsLoss
from kerasx.losses._triplet import serializable


@serializable
class GIoULoss(AddonsLoss):
    """One less the generalized intersection over union of boxes `[y_min, x_min, y_max, x_max]`.

    With `mode="iou"` it is the plain one, which has no gradient for boxes that are apart.

    Examples:
        >>> float(tfa.losses.GIoULoss()([[0, 0, 2, 2]], [[0, 0, 1, 2]]))
        0.5

    Reference:
        Rezatofighi et al. 2019, "Generalized Intersection over Union".
    """

    def __init__(
        self, mode: str = "giou", reduction: str | None = "auto", name: str = "giou_loss"
    ) -> None:
        check_choice("mode", mode, ("giou", "iou"))
        super().__init__(giou_loss, reduction, name, mode=mode)


@serializable
def giou_loss(y_true: Any, y_pred: Any, mode: str = "giou") -> Any:
    """`GIoULoss` as a function, with a value for each box.

    Examples:
        >>> tuple(tfa.losses.giou_loss([[0, 0, 2, 2]], [[0, 0, 1, 2]]).shape)
        (1,)
    """
    check_choice("mode", mode, ("giou", "iou"))
    found = widened(y_pred)
    wanted = ops.cast(ops.convert_to_tensor(y_true), found.dtype)
    if {tuple(each.shape[-1:]) for each in (found, wanted)} - {(4,), (None,)}:
        raise ValueError(
            "`y_true` and `y_pred` must be boxes, with 4 numbers in their last axis. "
            f"Received: shapes {tuple(wanted.shape)} and {tuple(found.shape)}"
        )
    # Each coordinate is a tensor of its own, as operations along an axis of two are slow.
    corners = (ops.unstack(each, 4, axis=-1) for each in (found, wanted))
    (low, high), (true_low, true_high) = ((each[:2], each[2:]) for each in corners)
    overlap = _area(map(ops.maximum, low, true_low), map(ops.minimum, high, true_high))
    union = _area(low, high) + _area(true_low, true_high) - overlap
    loss = 1 - ratio(overlap, union)
    if mode == "iou":
        return loss
    hull = _area(map(ops.minimum, low, true_low), map(ops.maximum, high, true_high))
    return loss + ratio(hull - union, hull)


def _area(low: Any, high: Any) -> Any:
    height, width = (ops.relu(end - start) for start, end in zip(low, high, strict=True))
    return height * width
