from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import _tf_xla

abs, floor, round = tf.abs, tf.floor, tf.round
cos, exp, sin = tf.cos, tf.exp, tf.sin
clip, minimum, maximum, where = tf.clip_by_value, tf.minimum, tf.maximum, tf.where
cast, concatenate, reshape, stack = tf.cast, tf.concat, tf.reshape, tf.stack
arange, cumsum, sort, sum, max = tf.range, tf.cumsum, tf.sort, tf.reduce_sum, tf.reduce_max
take, stop_gradient = tf.gather, tf.stop_gradient


def tensor(value: Any, dtype: str | None = None) -> Any:
    if isinstance(value, list | tuple) and any(map(tf.is_tensor, tf.nest.flatten(value))):
        return tf.stack([tensor(each, dtype) for each in value])
    value = tf.convert_to_tensor(value.value if isinstance(value, keras.Variable) else value)
    return tf.cast(value, dtype) if dtype else value


def rank(array: Any) -> int | None:
    return array.shape.rank


def shape(array: Any) -> list[Any]:
    """Each size is a number if the graph knows it."""
    sizes = tf.shape(array)
    return [sizes[axis] if each is None else each for axis, each in enumerate(array.shape)]


def batch_of_unknown_rank(image: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`tf.io.decode_image` gives such images."""
    rank = tf.rank(image)
    is_batch, is_gray = tf.cast(rank >= 4, "int32"), tf.cast(rank == 2, "int32")
    sizes = tf.concat([[1], tf.shape(image), [1]], 0)[is_batch : is_batch + 4]
    batch = tf.reshape(image, tf.ensure_shape(sizes, [4]))
    return batch, lambda done: tf.reshape(done, tf.shape(done)[1 - is_batch : 4 - is_gray])


def pad(images: Any, margins: Sequence[Sequence[int]], value: Any) -> Any:
    return tf.pad(images, margins, constant_values=tf.cast(value, images.dtype))


def mirror(images: Any, margins: Sequence[Sequence[int]], mode: str) -> Any:
    return tf.pad(images, [(0, 0), *margins, (0, 0)], mode)


def window_sums(images: Any, weights: Any) -> Any:
    count, height, width, channels = shape(images)
    if weights.shape[1] == 1 and isinstance(width, int) and width > 1:
        # The kernel is much faster with many channels, so a whole row is given as one pixel.
        sums = window_sums(tf.reshape(images, [count, height, 1, width * channels]), weights)
        return tf.reshape(sums, [count, height - weights.shape[0] + 1, width, channels])
    filters = tf.tile(weights[:, :, None, None], [1, 1, channels, 1])
    return tf.nn.depthwise_conv2d(images, filters, [1, 1, 1, 1], "VALID")


def project(
    images: Any, transforms: Any, size: Any, interpolation: str, mode: str, fill: Any
) -> Any:
    """Returns None where TensorFlow's own kernel can't do it, or would truncate 100 to 99."""
    is_exact = images.dtype in (tf.uint8, tf.int32) and interpolation == "nearest"
    if _tf_xla.is_compiling() or rank(fill) != 0 or not (is_exact or images.dtype == tf.float32):
        return None
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transforms,
        output_shape=tensor(size, "int32"),
        fill_value=fill,
        interpolation=interpolation.upper(),
        fill_mode=mode.upper(),
    )


def lerp(start: Any, end: Any, share: Any) -> Any:
    return start + share * (end - start)


def count(numbers: Any, size: Any) -> Any:
    if _tf_xla.is_compiling():
        return tf.math.unsorted_segment_sum(tf.ones_like(numbers), numbers, size)
    return tf.raw_ops.Bincount(arr=numbers, size=size, weights=tf.zeros([0], "int32"))


def random_integers(count: Any, seed: Any) -> Any:
    if isinstance(seed, keras.random.SeedGenerator):
        return keras.random.randint([count], 0, 1 << 30, seed=seed)
    return tf.random.uniform([count], 0, 1 << 30, "int32", seed)


def with_gradient(forward: Any, backward: Any, images: Any, settings: Any) -> Any:
    @tf.custom_gradient
    def both(images: Any) -> tuple[Any, Any]:
        return forward(images, settings), lambda upstream: backward(upstream, settings)

    return both(images)


def with_rank(array: Any, rank: int) -> Any:
    return tf.ensure_shape(array, [None] * rank)
