from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from kerasx.addons.image._ops._random import random_integers as random_integers

abs, floor, round = torch.abs, torch.floor, torch.round
cos, exp, sin = torch.cos, torch.exp, torch.sin
clip, minimum, maximum, where = torch.clamp, torch.minimum, torch.maximum, torch.where
concatenate, lerp, reshape, stack = torch.cat, torch.lerp, torch.reshape, torch.stack
cumsum, sum, max, stop_gradient = torch.cumsum, torch.sum, torch.amax, torch.detach


def tensor(value: Any, dtype: str | None = None) -> Any:
    if isinstance(value, list | tuple) and any(map(torch.is_tensor, keras.tree.flatten(value))):
        return torch.stack([tensor(each, dtype) for each in value])
    own = value.dtype.name if isinstance(value, np.ndarray) else None
    return keras.ops.convert_to_tensor(value, dtype or own)


def cast(array: Any, dtype: Any) -> Any:
    return array.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def arange(size: int) -> Any:
    return keras.ops.arange(size, dtype="int32")


def rank(array: Any) -> int:
    return array.ndim


def shape(array: Any) -> Sequence[int]:
    return array.shape


def sort(array: Any, axis: int) -> Any:
    return torch.sort(array, axis).values


def take(array: Any, indices: Any, axis: int = 0) -> Any:
    return array.index_select(axis, indices.reshape(-1)).unflatten(axis, indices.shape)


def pad(images: Any, margins: Sequence[Sequence[int]], value: Any) -> Any:
    sides = [side for each in reversed(margins) for side in each]
    return torch.nn.functional.pad(images, sides, value=float(value))


def mirror(images: Any, margins: Sequence[Sequence[int]], mode: Any) -> Any:
    if mode == "reflect":
        planes = torch.nn.functional.pad(images.movedim(3, 1), [*margins[1], *margins[0]], mode)
        return planes.movedim(1, 3)
    for axis, margin in enumerate(margins, 1):
        images = take(images, tensor(np.pad(np.arange(images.shape[axis]), margin, mode)), axis)
    return images


def window_sums(images: Any, weights: Any) -> Any:
    planes, channels = images.movedim(3, 1), images.shape[3]
    filters = weights.expand(channels, 1, -1, -1)
    return torch.nn.functional.conv2d(planes, filters, groups=channels).movedim(1, 3)


def count(numbers: Any, size: int) -> Any:
    if numbers.is_meta:  # Keras finds shapes with such tensors, which `bincount` refuses.
        return numbers.new_empty(size)
    return torch.bincount(numbers, minlength=size)


def with_gradient(forward: Any, backward: Any, images: Any, settings: Any) -> Any:
    return _WithGradient.apply(forward, backward, images, settings)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, images: Any, settings: Any) -> Any:
        context.pull_back = lambda upstream: backward(upstream, settings)
        return forward(images, settings)

    @staticmethod
    def backward(context: Any, upstream: Any) -> tuple[Any, ...]:
        return None, None, context.pull_back(upstream), None
