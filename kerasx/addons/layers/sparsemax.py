"""Sparsemax as a layer."""

from typing import Any

import keras

from kerasx.addons.activations import sparsemax
from kerasx.losses._triplet import serializable


@serializable
class Sparsemax(keras.Layer):
    """`activations.sparsemax` as a layer.

    Examples:
        >>> float(tfa.layers.Sparsemax()(np.float32([[1.0, 0.5]]))[0, 0])
        0.75
    """

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return sparsemax(inputs, self.axis)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}
