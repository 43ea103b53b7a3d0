"""Reads images between their pixels. Coordinates have the batch's axis first, or 1 in its place."""

from typing import Any

from kerasx.addons.image import _images


def nearest(ops: Any, images: Any, y: Any, x: Any, fill: Any) -> Any:
    """A half is rounded away from zero, as in TensorFlow's kernel."""
    _, height, width, _ = ops.shape(images)
    is_inside = (y > -0.5) & (y < _float(ops, height) - 0.5)
    is_inside &= (x > -0.5) & (x < _float(ops, width) - 0.5)
    y, x = (ops.cast(ops.where(is_inside, each + 0.5, 0.0), "int32") for each in (y, x))
    pixels, firsts = _pixels(ops, images, y)
    found = ops.take(pixels, firsts + (y * width + x))
    return ops.where(is_inside[..., None], found, ops.cast(ops.tensor(fill), images.dtype))


def bilinear(ops: Any, images: Any, y: Any, x: Any, fill: Any = None) -> Any:
    """Beyond the edges, the image has the value `fill`, or else that of the nearest edge."""
    if fill is not None:
        images, y, x = ops.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], fill), y + 1, x + 1
    _, height, width, _ = ops.shape(images)
    (top, down), (left, across) = _split(ops, y, height), _split(ops, x, width)
    pixels, firsts = _pixels(ops, images, y)
    first = firsts + (top * width + left)
    corners = [_images.widened(ops, ops.take(pixels, first + n)) for n in (0, 1, width, width + 1)]
    down, across = (ops.cast(each, corners[0].dtype)[..., None] for each in (down, across))
    upper, lower = ops.lerp(*corners[:2], across), ops.lerp(*corners[2:], across)
    return _images.narrowed(ops, ops.lerp(upper, lower, down), images)


def _split(ops: Any, coordinates: Any, size: Any) -> tuple[Any, Any]:
    """Returns the pixel before each coordinate, and how far it is on the way to the next."""
    last = ops.cast(ops.tensor(size - 1), coordinates.dtype)
    coordinates = ops.clip(coordinates, last * 0, last)
    before = ops.clip(ops.cast(coordinates, "int32"), 0, size - 2)  # NaN may give any integer.
    return before, coordinates - ops.cast(before, coordinates.dtype)


def _pixels(ops: Any, images: Any, coordinates: Any) -> tuple[Any, Any]:
    """Returns all the pixels as rows, and the first row of each image."""
    count, height, width, channels = ops.shape(images)
    firsts = ops.reshape(
        ops.arange(count) * (height * width), [-1] + [1] * (ops.rank(coordinates) - 1)
    )
    return ops.reshape(images, [-1, channels]), firsts


def _float(ops: Any, size: Any) -> Any:
    return size if isinstance(size, int) else ops.cast(size, "float32")
