"""Summaries for TensorBoard from a layer, a step or a callback, on any backend.

They go to the `kerasx.callbacks.TensorBoard` of the `fit` under way, and nowhere if there is none.
"""

from typing import Any

import numpy as np

from kerasx._messages import check_int
from kerasx.summary import _listening
from kerasx.summary._encoding import Series

__all__ = ["histogram", "image", "scalar"]


def scalar(name: str, value: Any) -> None:
    """Logs a number.

    Examples:
        >>> class Watched(keras.layers.ReLU):
        ...     def call(self, inputs):
        ...         kerasx.summary.scalar("dead units", keras.ops.mean(inputs < 0))
        ...         return super().call(inputs)

    Args:
        name: The tag in TensorBoard.
        value: A number, or a tensor of one.
    """
    if any(size not in (1, None) for size in _shape(name, value)):
        raise ValueError(f"The scalar {name!r} must be one number. Received: {_described(value)}")
    _listening.report(Series(name, "scalar"), value)


def histogram(name: str, values: Any, buckets: int = 30) -> None:
    """Logs how some values are distributed. Those that aren't finite are left out.

    Examples:
        >>> kerasx.summary.histogram("kernel", model.layers[0].kernel)

    Args:
        name: The tag in TensorBoard.
        values: An array or tensor of any shape.
        buckets: The number of bars.
    """
    _shape(name, values)
    _listening.report(Series(name, "histogram", check_int("buckets", buckets)), values)


def image(name: str, images: Any, max_outputs: int = 3) -> None:
    """Logs the first images of a batch.

    Examples:
        >>> kerasx.summary.image("noise", np.random.rand(8, 28, 28, 1))

    Args:
        name: The tag in TensorBoard.
        images: Of shape `(batch, height, width, channels)`, with 1 to 4 channels. Floats run from
            0 to 1, and integers from 0 to 255; what lies outside is clipped.
        max_outputs: How many to keep.
    """
    shape = _shape(name, images)
    if len(shape) != 4 or shape[-1] not in (1, 2, 3, 4, None):
        raise ValueError(
            f"The images {name!r} must have the shape (batch, height, width, channels), with 1 to "
            f"4 channels. Received: {_described(images)}"
        )
    _listening.report(Series(name, "image"), images[: check_int("max_outputs", max_outputs)])


def _shape(name: str, value: Any) -> tuple[int | None, ...]:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A summary's `name` must be some text. Received: name={name!r}")
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"The summary {name!r} must be of numbers. Received: {value!r}")
    return np.shape(value)


def _described(value: Any) -> str:
    return f"shape {tuple(value.shape) if hasattr(value, 'shape') else np.shape(value)}"
