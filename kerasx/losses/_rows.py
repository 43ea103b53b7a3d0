"""Sorting, searching and indexing in each row of a matrix, by each backend's quickest means.

PyTorch fuses nothing, so there they work in place, and on floats, as it is slow with booleans.
"""

from typing import Any

import keras
import numpy as np
from keras import ops


def least_above(matrix: Any, bounds: Any) -> Any:
    """Each row's least value above its bound, or a huge one if there is none."""
    if keras.backend.backend() != "torch":
        return ops.min(ops.where(matrix > bounds[:, None], matrix, float("inf")), axis=1)
    import torch

    is_out = torch.le(matrix, bounds[:, None], out=torch.empty_like(matrix))
    largest = torch.finfo(matrix.dtype).max
    return torch.maximum(is_out.mul_(2).sub_(1).mul_(largest), matrix, out=is_out).amin(1)


def move(totals: Any, amounts: Any, matrix: Any, values: Any, places: Any) -> Any:
    """Moves each row's amount to its place, evenly from the cells where `matrix` has its value."""
    if keras.backend.backend() != "torch":
        chosen = ops.cast(matrix == values[:, None], matrix.dtype)
        shares = amounts / ops.maximum(ops.sum(chosen, axis=1), 1)
        columns = ops.arange(ops.shape(matrix)[1], dtype="int32")
        is_place = columns[None, :] == ops.where(amounts > 0, places, -1)[:, None]
        return ops.where(is_place, amounts[:, None], totals - chosen * shares[:, None])
    import torch

    chosen = torch.eq(matrix, values[:, None], out=torch.empty_like(matrix))
    totals.addcmul_(chosen, (-amounts / chosen.sum(1).clamp_(min=1))[:, None])
    return totals.scatter_add_(1, places[:, None].long(), amounts[:, None])


def sort_rows(matrix: Any) -> Any:
    backend = keras.backend.backend()
    if backend == "torch" and matrix.device.type == "cpu":
        import torch

        # NumPy's sort uses vector instructions, and makes no indices.
        return torch.from_numpy(np.sort(matrix.detach().numpy(), axis=1))
    if backend == "jax" and matrix.dtype == "float32":
        import jax

        # XLA sorts integers far more quickly. These are in the order of the floats.
        def flipped(bits: Any) -> Any:
            return bits ^ ((bits >> 31) & 0x7FFFFFFF)

        return flipped(jax.lax.sort(flipped(matrix.view("int32")), is_stable=False)).view("float32")
    return ops.sort(matrix, axis=1)


def search_rows(ordered: Any, values: Any) -> Any:
    """For each value, the first place in its row of `ordered` that is no smaller, or the last."""
    last = ops.shape(ordered)[1] - 1
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.minimum(tf.searchsorted(ordered, values), last)
    if keras.backend.backend() == "torch":
        import torch

        return torch.searchsorted(ordered, values).clamp_(max=last)
    places = ops.zeros(values.shape, "int32")
    for power in reversed(range(last.bit_length())):
        farther = ops.minimum(places + 2**power, last)
        places = ops.where(gather_rows(ordered, farther - 1) < values, farther, places)
    return places


def gather_rows(matrix: Any, places: Any) -> Any:
    if keras.backend.backend() == "torch":
        return matrix.gather(1, places)
    flat, cells = ops.reshape(matrix, (-1,)), _cells(places)
    if keras.backend.backend() == "jax":
        return flat.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
    import tensorflow as tf

    return tf.gather(flat, cells)


def add_up_rows(values: Any, places: Any) -> Any:
    """For each place in a row, the sum of the row's values that have it."""
    if keras.backend.backend() == "torch":
        return values.new_zeros(values.shape).scatter_add_(1, places, values)
    height, width = ops.shape(values)
    flat, cells = (ops.reshape(each, (-1,)) for each in (values, _cells(places)))
    return ops.reshape(ops.segment_sum(flat, cells, height * width), (height, width))


def _cells(places: Any) -> Any:
    height, width = ops.shape(places)
    return places + width * ops.arange(height, dtype="int32")[:, None]
