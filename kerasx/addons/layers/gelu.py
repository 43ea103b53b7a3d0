"""The Gaussian error linear unit as a layer."""

from typing import Any

import keras

from kerasx.addons.activations import gelu
from kerasx.losses._triplet import serializable


@serializable
class GELU(keras.Layer):
    """`activations.gelu` as a layer, and so the approximation by default.

    Examples:
        >>> round(float(tfa.layers.GELU()(np.ones(1, "float32"))[0]), 5)
        0.84119
    """

    def __init__(self, approximate: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.approximate = approximate
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return gelu(inputs, self.approximate)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "approximate": self.approximate}
