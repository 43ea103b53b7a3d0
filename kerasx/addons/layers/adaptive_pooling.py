"""Pooling into a given number of equal bins along each spatial axis."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import keras
from keras import ops

from kerasx._messages import check_choice, check_int
from kerasx.losses._triplet import serializable


class _AdaptivePooling(keras.Layer):
    """Keras has such layers only from 3.13 on, and they need sizes that are known in advance."""

    _RANK: ClassVar[int]
    _reduce: ClassVar[Callable[..., Any]]

    def __init__(
        self, output_size: int | Iterable[int], data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        sizes = output_size if isinstance(output_size, Iterable) else [output_size] * self._RANK
        self.output_size = tuple(check_int("output_size", each) for each in sizes)
        if len(self.output_size) != self._RANK:
            raise ValueError(
                f"`output_size` must have {self._RANK} sizes. Received: {output_size=}"
            )
        self.data_format = data_format or keras.config.image_data_format()
        check_choice("data_format", self.data_format, ("channels_last", "channels_first"))
        self._first = 1 if self.data_format == "channels_last" else 2
        self.input_spec = keras.InputSpec(ndim=self._RANK + 2)

    def call(self, inputs: Any) -> Any:
        self.compute_output_shape(tuple(inputs.shape))
        shape, first, end = ops.shape(inputs), self._first, self._first + self._RANK
        pairs = zip(shape[first:end], self.output_size, strict=True)
        bins = [each for size, count in pairs for each in (count, size // count)]
        parted = ops.reshape(inputs, (*shape[:first], *bins, *shape[end:]))
        return type(self)._reduce(parted, tuple(range(first + 1, first + len(bins), 2)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        first, end = self._first, self._first + self._RANK
        pairs = zip(input_shape[first:end], self.output_size, strict=True)
        if any(size is not None and size % count for size, count in pairs):
            raise ValueError(
                f"`output_size` must divide the inputs' sizes. Received: output_size="
                f"{self.output_size}, and inputs of shape {tuple(input_shape)}"
            )
        return (*input_shape[:first], *self.output_size, *input_shape[end:])

    def get_config(self) -> dict[str, Any]:
        own = {"output_size": self.output_size, "data_format": self.data_format}
        return {**super().get_config(), **own}


@serializable
class AdaptiveAveragePooling1D(_AdaptivePooling):
    """The mean of each of `output_size` equal parts of a sequence.

    Examples:
        >>> tuple(tfa.layers.AdaptiveAveragePooling1D(2)(np.ones((1, 6, 3))).shape)
        (1, 2, 3)
    """

    _RANK, _reduce = 1, ops.mean


@serializable
class AdaptiveAveragePooling2D(_AdaptivePooling):
    """The mean of each of `output_size` equal parts of an image.

    Examples:
        >>> tuple(tfa.layers.AdaptiveAveragePooling2D(2)(np.ones((1, 6, 6, 3))).shape)
        (1, 2, 2, 3)
    """

    _RANK, _reduce = 2, ops.mean


@serializable
class AdaptiveAveragePooling3D(_AdaptivePooling):
    """The mean of each of `output_size` equal parts of a volume.

    Examples:
        >>> tuple(tfa.layers.AdaptiveAveragePooling3D(2)(np.ones((1, 6, 6, 6, 3))).shape)
        (1, 2, 2, 2, 3)
    """

    _RANK, _reduce = 3, ops.mean


@serializable
class AdaptiveMaxPooling1D(_AdaptivePooling):
    """The largest value of each of `output_size` equal parts of a sequence.

    Examples:
        >>> tuple(tfa.layers.AdaptiveMaxPooling1D(2)(np.ones((1, 6, 3))).shape)
        (1, 2, 3)
    """

    _RANK, _reduce = 1, ops.max


@serializable
class AdaptiveMaxPooling2D(_AdaptivePooling):
    """The largest value of each of `output_size` equal parts of an image.

    Examples:
        >>> tuple(tfa.layers.AdaptiveMaxPooling2D(2)(np.ones((1, 6, 6, 3))).shape)
        (1, 2, 2, 3)
    """

    _RANK, _reduce = 2, ops.max


@serializable
class AdaptiveMaxPooling3D(_AdaptivePooling):
    """The largest value of each of `output_size` equal parts of a volume.

    Examples:
        >>> tuple(tfa.layers.AdaptiveMaxPooling3D(2)(np.ones((1, 6, 6, 6, 3))).shape)
        (1, 2, 2, 2, 3)
    """

    _RANK, _reduce = 3, ops.max
