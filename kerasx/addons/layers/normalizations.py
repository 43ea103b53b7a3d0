"""Normalizations within each row of a batch."""

from typing import Any

import keras
from keras import ops

from kerasx._model._arrays import widened
from kerasx.losses._triplet import serializable


@serializable
class GroupNormalization(keras.layers.GroupNormalization):
    """Keras's layer, which has the arguments and the numbers of addons', under addons' saved name.

    Examples:
        >>> tuple(tfa.layers.GroupNormalization(groups=2)(np.ones((1, 5, 4))).shape)
        (1, 5, 4)

    Reference:
        Wu and He 2018, "Group Normalization".
    """

    def build(self, input_shape: Any) -> None:
        if self.axis % len(input_shape) == 0:
            raise ValueError(f"`axis` must not be that of the batch. Received: axis={self.axis}")
        super().build(input_shape)

    def call(self, inputs: Any) -> Any:
        """It finds a factor and a shift for each channel, so it goes through the inputs less."""
        x, axis = widened(inputs), self.axis % len(inputs.shape)
        others = [each for each in range(1, len(x.shape)) if each != axis]
        size = x.shape[axis] // self.groups
        mean, variance = (ops.reshape(n, (-1, self.groups, size)) for n in _moments(x, others))
        centre = ops.mean(mean, -1, keepdims=True)
        variance = ops.mean(variance + ops.square(mean - centre), -1, keepdims=True)
        factor = ops.rsqrt(variance + self.epsilon) * self._by_group(self.gamma, 1, x.dtype, size)
        shift = self._by_group(self.beta, 0, x.dtype, size) - centre * factor
        shape = [-1, *(1 if each in others else x.shape[axis] for each in range(1, len(x.shape)))]
        outputs = x * ops.reshape(factor, shape) + ops.reshape(shift, shape)
        return ops.cast(outputs, self.compute_dtype)

    def _by_group(self, variable: Any, default: float, dtype: Any, size: int) -> Any:
        if variable is None:
            return ops.full((self.groups, size), default, dtype)
        return ops.reshape(ops.cast(variable, dtype), (self.groups, size))


@serializable
class InstanceNormalization(GroupNormalization):
    """`GroupNormalization` with a group for each channel.

    Examples:
        >>> image = np.array([[[1.0], [3.0]]])
        >>> outputs = tfa.layers.InstanceNormalization()(image)
        >>> keras.ops.convert_to_numpy(outputs).round().tolist()
        [[[-1.0], [1.0]]]

    Reference:
        Ulyanov et al. 2016, "Instance Normalization".
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "groups": -1})


def _moments(x: Any, axes: list[int]) -> tuple[Any, Any]:
    if not axes:
        return x, ops.zeros_like(x)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.nn.moments(x, axes)  # It has one kernel for the squared differences.
    mean = ops.mean(x, axes, keepdims=True)
    return mean, ops.mean(ops.square(x - ops.stop_gradient(mean)), axes, keepdims=True)
