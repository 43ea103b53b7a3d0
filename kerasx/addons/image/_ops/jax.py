import builtins
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kerasx.addons.image._ops._random import random_integers as random_integers

abs, floor, round = jnp.abs, jnp.floor, jnp.round
cos, exp, sin = jnp.cos, jnp.exp, jnp.sin
minimum, maximum, where = jnp.minimum, jnp.maximum, jnp.where
cast, concatenate, reshape, stack = jnp.astype, jnp.concatenate, jnp.reshape, jnp.stack
arange, cumsum, sort, sum, max = jnp.arange, jnp.cumsum, jnp.sort, jnp.sum, jnp.max
rank, shape, stop_gradient = jnp.ndim, jnp.shape, jax.lax.stop_gradient


def tensor(value: Any, dtype: str | None = None) -> Any:
    return jnp.asarray(value.value if isinstance(value, keras.Variable) else value, dtype)


def clip(array: Any, low: Any, high: Any) -> Any:
    """JAX's own halves the gradient at the limits, where the other libraries keep it whole."""
    return jnp.where(array < low, low, jnp.where(array > high, high, array))


def take(array: Any, indices: Any, axis: int = 0) -> Any:
    return jnp.take(array, indices, axis, mode="clip")


def pad(images: Any, margins: Sequence[Sequence[int]], value: Any) -> Any:
    return jnp.pad(images, margins, constant_values=value)


def mirror(images: Any, margins: Sequence[Sequence[int]], mode: Any) -> Any:
    for axis, margin in enumerate(margins, 1):
        images = take(images, np.pad(np.arange(images.shape[axis]), margin, mode), axis)
    return images


def window_sums(images: Any, weights: Any) -> Any:
    """XLA fuses these slices into one loop, which is much faster than its convolution on a CPU."""
    # Without the barrier, it would compute the images anew for each weight.
    images = jax.lax.optimization_barrier(images)
    height, width = np.subtract(images.shape[1:3], weights.shape) + 1
    places = np.ndindex(weights.shape)
    return builtins.sum(images[:, y : y + height, x : x + width] * weights[y, x] for y, x in places)


def lerp(start: Any, end: Any, share: Any) -> Any:
    return start + share * (end - start)


def count(numbers: Any, size: int) -> Any:
    return jnp.bincount(numbers, length=size)


def with_gradient(forward: Any, backward: Any, images: Any, settings: Any) -> Any:
    function = jax.custom_vjp(forward)
    function.defvjp(
        lambda images, settings: (forward(images, settings), settings),
        lambda settings, upstream: (backward(upstream, settings), None),
    )
    return function(images, settings)
