"""The activations of tensorflow-addons."""

from typing import Any

import keras

from kerasx.addons import _successors
from kerasx.losses._triplet import serializable

__all__ = ["gelu", "mish"]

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
    return keras.activations.gelu(keras.ops.convert_to_tensor(x), approximate=approximate)


@serializable
def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`.

    Examples:
        >>> round(float(tfa.activations.mish(1.0)), 4)
        0.8651

    Reference:
        Misra 2019, "Mish: A Self Regularized Non-Monotonic Activation Function".
    """
    return keras.activations.mish(keras.ops.convert_to_tensor(x))
