"""Fills a rectangle in each image of a batch."""

import numbers
from typing import Any

import keras

from kerasx.addons.image import _images
from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for


@image_function
def cutout(images: Any, mask_size: Any, offset: Any = (0, 0), constant_values: Any = 0) -> Any:
    """Fills a rectangle around `offset`.

    Examples:
        >>> float(keras.ops.sum(tfa.image.cutout(np.ones((1, 4, 4, 1)), 2, (2, 2))))
        12.0

    Args:
        images: Of shape `(batch, height, width, channels)`.
        mask_size: The rectangle's height and width, or one number for both. They are even.
        offset: The row and the column of its centre, or those for each image.
        constant_values: The value or the colour that fills it.

    Reference:
        DeVries and Taylor 2017, "Improved Regularization of Convolutional Neural Networks with
        Cutout".
    """
    ops = ops_for(images, mask_size, offset)
    images, halves = _batch(ops, images), _halves(ops, mask_size)
    centres = ops.reshape(ops.tensor(offset, "int32"), [-1, 2])
    places = [ops.arange(each) for each in ops.shape(images)[1:3]]
    gaps = [places[n] - ops.reshape(centres[:, n], [-1, 1]) for n in range(2)]
    rows, columns = ((gaps[n] >= -halves[n]) & (gaps[n] < halves[n]) for n in range(2))
    fill = ops.cast(ops.tensor(constant_values), images.dtype)
    return ops.where(rows[:, :, None, None] & columns[:, None, :, None], fill, images)


@image_function
def random_cutout(images: Any, mask_size: Any, constant_values: Any = 0, seed: Any = None) -> Any:
    """`cutout` at a random place in each image, at which the whole rectangle is inside.

    Within a layer's `call`, give `seed` a `keras.random.SeedGenerator` that the layer holds. JAX
    needs that, and a run then resumes with the same rectangles.

    Examples:
        >>> float(keras.ops.sum(tfa.image.random_cutout(np.ones((3, 5, 5, 1)), 2)))
        63.0
    """
    ops = ops_for(images, mask_size)
    images, halves = _batch(ops, images), _halves(ops, mask_size)
    count, *sizes = ops.shape(images)[:3]
    rooms = ops.tensor(sizes, "int32") - 2 * halves
    drawn = ops.reshape(ops.random_integers(count * 2, seed), [-1, 2]) % ops.where(
        rooms > 0, rooms, 1
    )
    centres = ops.where(rooms > 0, halves + drawn, ops.tensor(sizes, "int32") // 2)
    return cutout(images, mask_size, centres, constant_values)


def _batch(ops: Any, images: Any) -> Any:
    _images.check_rank(ops, "images", images := ops.tensor(images), 4)
    return _images.as_batch(ops, images)[0]


def _halves(ops: Any, mask_size: Any) -> Any:
    sizes = keras.tree.flatten(mask_size)
    if len(sizes) > 2 or any(isinstance(n, numbers.Real) and (n % 2 or n < 0) for n in sizes):
        raise ValueError(
            f"`mask_size` must be one even number or two. Received: mask_size={mask_size!r}"
        )
    return ops.tensor(mask_size, "int32") // 2 + ops.arange(2) * 0
