"""The activations of tensorflow-addons."""

import math
from typing import Any

import keras
from keras import ops

from kerasx.addons import _successors
from kerasx.losses._triplet import serializable

__all__ = ["gelu", "hardshrink", "mish", "softshrink", "sparsemax", "tanhshrink"]

__getattr__ = _successors.explainer(__name__)


@serializable
def gelu(x: Any, approximate: bool = True) -> Any:
    """The Gaussian error linear unit. Unlike Keras's, it is the approximation by default.

    Examples:
        >>> round(float(tfa.activations.gelu(1.0)), 5)
        0.84119

    Reference:
        Hendrycks and Gimpel 2016, "Gaussian Error Linear Units".
    """
    x = ops.convert_to_tensor(x)
    if approximate and keras.backend.backend() == "tensorflow":
        # This is the same function in fewer operations, and without TensorFlow's slow power.
        slope = math.sqrt(8 / math.pi)
        return x * ops.sigmoid(x * (ops.square(x) * (0.044715 * slope) + slope))
    return keras.activations.gelu(x, approximate=approximate)


@serializable
def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`.

    Examples:
        >>> round(float(tfa.activations.mish(1.0)), 4)
        0.8651

    Reference:
        Misra 2019, "Mish: A Self Regularized Non-Monotonic Activation Function".
    """
    return keras.activations.mish(ops.convert_to_tensor(x))


@serializable
def hardshrink(x: Any, lower: float = -0.5, upper: float = 0.5) -> Any:
    """Zero from `lower` to `upper`, and `x` elsewhere.

    Examples:
        >>> float(tfa.activations.hardshrink(0.75))
        0.75
    """
    x = _checked(x, lower, upper)
    return x * ops.cast((x < lower) | (x > upper), x.dtype)


@serializable
def softshrink(x: Any, lower: float = -0.5, upper: float = 0.5) -> Any:
    """How far `x` is below `lower` or above `upper`.

    Examples:
        >>> float(tfa.activations.softshrink(0.75))
        0.25
    """
    x = _checked(x, lower, upper)
    return ops.where(x < lower, x - lower, ops.where(x > upper, x - upper, ops.zeros_like(x)))


@serializable
def tanhshrink(x: Any) -> Any:
    """`x - tanh(x)`.

    Examples:
        >>> round(float(tfa.activations.tanhshrink(1.0)), 4)
        0.2384
    """
    return keras.activations.tanh_shrink(ops.convert_to_tensor(x))


@serializable
def sparsemax(logits: Any, axis: int = -1) -> Any:
    """The probabilities that are nearest to the logits. Unlike a softmax's, some may be zero.

    Examples:
        >>> keras.ops.convert_to_numpy(tfa.activations.sparsemax([1.0, 0.5, -1.0])).tolist()
        [0.75, 0.25, 0.0]

    Reference:
        Martins and Astudillo 2016, "From Softmax to Sparsemax".
    """
    logits = ops.moveaxis(ops.convert_to_tensor(logits), axis, -1)
    falling = ops.flip(ops.sort(ops.stop_gradient(logits), -1), -1)
    counts = ops.cumsum(ops.ones_like(falling), -1)
    # The threshold is the largest of those that the first one, two, ... logits would give.
    threshold = ops.max((ops.cumsum(falling, -1) - 1) / counts, -1, keepdims=True)
    is_kept = logits > threshold
    kept = ops.where(is_kept, logits, ops.zeros_like(logits))
    count = ops.sum(ops.cast(is_kept, logits.dtype), -1, keepdims=True)
    shares = kept - (ops.sum(kept, -1, keepdims=True) - 1) / count
    shares = ops.where(is_kept, shares, ops.zeros_like(shares))
    has_nan = ops.any(ops.isnan(logits), -1, keepdims=True)
    return ops.moveaxis(ops.where(has_nan, ops.full_like(shares, math.nan), shares), -1, axis)


def _checked(x: Any, lower: float, upper: float) -> Any:
    if lower > upper:
        raise ValueError(f"`lower` must not be above `upper`. Received: {lower=}, {upper=}")
    return ops.convert_to_tensor(x)
