"""Changes of an image's values, as in AutoAugment."""

import numbers
from typing import Any

import numpy as np

from kerasx._messages import check_int
from kerasx.addons.image import _images
from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for

_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], "float32") / 13


@image_function
def blend(image1: Any, image2: Any, factor: Any) -> Any:
    """Goes `factor` of the way from one image to the other, whose values are from 0 to 255.

    The result is float32 and rounded, but the numbers 0 and 1 give one of the images as it is.

    Examples:
        >>> np.asarray(tfa.image.blend([[0, 100]], [[200, 200]], 1.5)).tolist()
        [[255.0, 250.0]]
    """
    ops, is_number = ops_for(image1, image2, factor), isinstance(factor, numbers.Real)
    if is_number and factor in (0, 1):
        return ops.tensor(image2 if factor else image1)
    first, second, share = (ops.tensor(each, "float32") for each in (image1, image2, factor))
    mixed = first + share * (second - first)
    if is_number:
        return ops.round(mixed if 0 < factor < 1 else ops.clip(mixed, 0.0, 255.0))
    limited = ops.where((share < 0) | (share > 1), ops.clip(mixed, 0.0, 255.0), mixed)
    return ops.where((share == 0) | (share == 1), mixed, ops.round(limited))


@image_function
def sharpness(image: Any, factor: Any, name: str | None = None) -> Any:
    """Blends a smoothed image (`factor=0`) with the image itself (1), or goes beyond that.

    Examples:
        >>> int(tfa.image.sharpness(np.diag([0, 130, 0]).astype("uint8"), 0)[1, 1])
        50
    """
    ops = ops_for(image, factor)
    batch, as_given = _images.as_batch(ops, image)
    values = ops.pad(ops.cast(batch, "float32"), [(0, 0), (1, 1), (1, 1), (0, 0)], 0)
    smooth = _images.narrowed(ops, ops.window_sums(values, ops.tensor(_SMOOTHING)), batch)
    rows, columns = ((ops.arange(n) > 0) & (ops.arange(n) < n - 1) for n in ops.shape(batch)[1:3])
    smooth = ops.where(rows[:, None, None] & columns[:, None], smooth, batch)
    return as_given(ops.cast(blend(smooth, batch, factor), batch.dtype))


@image_function
def equalize(image: Any, bins: int = 256, name: str | None = None) -> Any:
    """Spreads the values of each channel of each image evenly from 0 to `bins - 1`, as PIL does.

    Examples:
        >>> np.asarray(tfa.image.equalize([[0, 0, 0, 1, 1, 1]], bins=4)).tolist()
        [[0, 0, 0, 3, 3, 3]]
    """
    ops, bins = ops_for(image), check_int("bins", bins, 2)
    batch, as_given = _images.as_batch(ops, image)
    count, _, _, channels = ops.shape(batch)
    # Each channel of each image has its own stretch of one long histogram.
    starts = ops.reshape(ops.arange(count * channels) * bins, [count, 1, 1, channels])
    places = ops.clip(ops.cast(batch, "int32"), 0, bins - 1) + starts
    counts = ops.reshape(ops.count(ops.reshape(places, [-1]), count * channels * bins), [-1, bins])
    below = ops.cumsum(counts, 1) - counts
    step = ops.max(below * ops.cast(counts > 0, below.dtype), 1)[:, None] // (bins - 1)
    table = ops.clip((below + step // 2) // ops.where(step > 0, step, 1), 0, bins - 1)
    table = ops.cast(ops.where(step > 0, table, ops.arange(bins)), batch.dtype)
    return as_given(ops.take(ops.reshape(table, [-1]), places))
