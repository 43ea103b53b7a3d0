"""Functions that read images at points that are given, with gradients for both."""

from typing import Any

from kerasx._messages import check_choice
from kerasx.addons.image import _images, _sampling
from kerasx.addons.image._images import image_function
from kerasx.addons.image._ops import ops_for


@image_function
def interpolate_bilinear(
    grid: Any, query_points: Any, indexing: str = "ij", name: str | None = None
) -> Any:
    """Reads each image at its points. A point outside gets the value of the nearest edge.

    Examples:
        >>> grid = np.arange(4, dtype="float32").reshape(1, 2, 2, 1)
        >>> float(tfa.image.interpolate_bilinear(grid, [[[0.5, 1.0]]])[0, 0, 0])
        2.0

    Args:
        grid: Of shape `(batch, height, width, channels)`, with at least 2 rows and columns.
        query_points: Of shape `(batch, points, 2)`.
        indexing: `"ij"` if a point is a row and a column, or `"xy"` for the other order.
        name: Is ignored, as in all these functions.
    """
    check_choice("indexing", indexing, ("ij", "xy"))
    ops = ops_for(grid, query_points)
    grid, points = _checked(ops, "grid", grid), _points(ops, "query_points", query_points, 3)
    y, x = points[..., 0], points[..., 1]
    return _sampling.bilinear(ops, grid, *((y, x) if indexing == "ij" else (x, y)))


@image_function
def dense_image_warp(image: Any, flow: Any, name: str | None = None) -> Any:
    """Gives the pixel at `(y, x)` the value at `(y, x) - flow[y, x]`, in a batch of images.

    Examples:
        >>> image = np.arange(4, dtype="float32").reshape(1, 2, 2, 1)
        >>> float(tfa.image.dense_image_warp(image, np.ones((1, 2, 2, 2)))[0, 1, 1, 0])
        0.0
    """
    ops = ops_for(image, flow)
    image, flow = _checked(ops, "image", image), _points(ops, "flow", flow, 4)
    rows, columns = (ops.cast(ops.arange(each), flow.dtype) for each in ops.shape(image)[1:3])
    return _sampling.bilinear(ops, image, rows[:, None] - flow[..., 0], columns - flow[..., 1])


@image_function
def resampler(data: Any, warp: Any, name: str | None = None) -> Any:
    """Reads each image at the points `(x, y)` of `warp`. Beyond its edges, it fades to zero.

    Examples:
        >>> float(tfa.image.resampler(np.ones((1, 2, 2, 1)), [[[-0.25, 0.0]]])[0, 0, 0])
        0.75

    Args:
        data: Of shape `(batch, height, width, channels)`.
        warp: Of shape `(batch, ..., 2)`.
        name: Is ignored.
    """
    ops = ops_for(data, warp)
    data, warp = _checked(ops, "data", data, 1), _points(ops, "warp", warp, *range(2, 9))
    return _sampling.bilinear(ops, data, warp[..., 1], warp[..., 0], fill=0)


def _checked(ops: Any, name: str, images: Any, smallest: int = 2) -> Any:
    _images.check_rank(ops, name, images := ops.tensor(images), 4)
    images, _ = _images.as_batch(ops, images)
    if any(each is not None and each < smallest for each in images.shape[1:3]):
        raise ValueError(
            f"`{name}` must have at least {smallest} rows and columns. "
            f"Received: {name} of shape {tuple(images.shape)}"
        )
    return images


def _points(ops: Any, name: str, points: Any, *ranks: int) -> Any:
    _images.check_rank(ops, name, points := ops.tensor(points), *ranks)
    if ops.rank(points) is None:
        points = ops.with_rank(points, ranks[0])
    if points.shape[-1] not in (2, None):
        raise ValueError(
            f"The last axis of `{name}` must have 2 coordinates. "
            f"Received: {name} of shape {tuple(points.shape)}"
        )
    return _images.widened(ops, points)
