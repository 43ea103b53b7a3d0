"""Distances between all the rows of a batch."""

from collections.abc import Callable
from typing import Any

from keras import ops

Metric = str | Callable[[Any], Any]

NAMES = ("L2", "squared-L2", "angular")
# Adding the square of this number keeps the slope of a root finite. Real distances round it away.
_TINY = 2.0**-60


def pairwise(embeddings: Any, metric: Metric) -> Any:
    return finish(ordering(embeddings, metric), metric)


def ordering(embeddings: Any, metric: Metric) -> Any:
    """A matrix that sorts as the distances do. `finish` turns any part of it into distances."""
    if callable(metric):
        matrix, rows = metric(embeddings), embeddings.shape[0]
        sizes = {size for size in (*matrix.shape, rows) if size is not None}
        if len(matrix.shape) != 2 or len(sizes) > 1:
            raise ValueError(
                "`distance_metric` must return a matrix of shape (batch, batch). "
                f"Received: shape {tuple(matrix.shape)}"
            )
        return ops.cast(matrix, embeddings.dtype)
    if metric == "angular":
        squares = ops.sum(embeddings * embeddings, axis=1, keepdims=True)
        directions = embeddings * ops.rsqrt(ops.maximum(squares, 1e-12))
        return 1 - directions @ ops.transpose(directions)
    centred = embeddings - _centre(ops.stop_gradient(embeddings))
    products = (-2 * centred) @ ops.transpose(centred)
    # With the values on the diagonal of `products`, equal rows are at a distance of exactly zero.
    diagonal = ops.arange(ops.shape(centred)[0], dtype="int32") * (ops.shape(centred)[0] + 1)
    exact = ops.take(ops.reshape(ops.stop_gradient(products), (-1,)), diagonal) / -2
    squares = ops.sum(centred * centred, axis=1)
    squares = exact + (squares - ops.stop_gradient(squares))
    return products + squares[:, None] + squares[None, :]


def finish(values: Any, metric: Metric) -> Any:
    if callable(metric):
        return values
    # Rounding can take a value below zero, where the root has no gradient.
    values = ops.relu(values)
    return ops.sqrt(values + _TINY**2) - _TINY if metric == "L2" else values


def _centre(embeddings: Any) -> Any:
    """Far from the origin, the products would round the distances away.

    It is the mean, rounded to a power of two, so that subtracting it is exact and keeps ties.
    """
    mean = ops.mean(embeddings, axis=0, keepdims=True)
    spread = ops.maximum(ops.max(ops.abs(embeddings - mean)), 1e-18)
    exponent = ops.floor(ops.log2(spread))
    grid = ops.power(ops.cast(2, embeddings.dtype), exponent)
    return ops.round(mean / grid) * grid
