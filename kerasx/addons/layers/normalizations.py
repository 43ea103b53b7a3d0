"""Normalizations within each row of a batch. Keras has their arithmetic."""

from typing import Any

import keras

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
