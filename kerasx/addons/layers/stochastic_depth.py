"""A residual branch that is dropped at random."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_number
from kerasx.losses._triplet import serializable


@serializable
class StochasticDepth(keras.Layer):
    """Adds `[shortcut, residual]`. In training, a whole batch has the residual or lacks it.

    In inference, the residual is multiplied by `survival_probability`.

    Examples:
        >>> float(tfa.layers.StochasticDepth(0.75)([np.ones(1), np.ones(1)])[0])
        1.75

    Reference:
        Huang et al. 2016, "Deep Networks with Stochastic Depth".
    """

    def __init__(
        self, survival_probability: float = 0.5, *, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.survival_probability = check_number("survival_probability", survival_probability, 0, 1)
        self.seed, self.seed_generator = seed, keras.random.SeedGenerator(seed)

    def call(self, x: Any, training: bool | None = None) -> Any:
        shortcut, residual = _pair(x)
        if not training:
            return shortcut + self.survival_probability * residual
        draw = keras.random.uniform((), dtype="float32", seed=self.seed_generator)
        return shortcut + ops.cast(draw < self.survival_probability, residual.dtype) * residual

    def compute_output_shape(self, input_shape: Any) -> Any:
        shortcut, _ = _pair(input_shape)
        if not isinstance(shortcut, tuple | list):
            raise ValueError(f"The input must be `[shortcut, residual]`. Received: {input_shape}")
        return shortcut

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return previous_mask and previous_mask[0]

    def get_config(self) -> dict[str, Any]:
        own = {"survival_probability": self.survival_probability, "seed": self.seed}
        return {**super().get_config(), **own}


def _pair(inputs: Any) -> Any:
    if not isinstance(inputs, list | tuple) or len(inputs) != 2:
        raise ValueError(f"The input must be `[shortcut, residual]`. Received: {inputs}")
    return inputs
