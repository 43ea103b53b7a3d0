"""Factors on the terms of a loss that follow the terms' own values.

A method's state is a matrix with a column for each term. Its first row holds the factors.
"""

from typing import Any

import numpy as np
from keras import ops

METHODS = ("normalized", "dwa")
_MOMENTUM = 0.99
_TEMPERATURE = 2.0


def first_state(count: int) -> np.ndarray:
    return np.array([[1.0], [0.0], [0.0], [0.0]], "float32").repeat(count, axis=1)


def normalized(state: Any, terms: Any) -> Any:
    """The factor is one over the running mean of a term's size, this batch's included."""
    _, mean, mass, unused = ops.unstack(state, 4)
    sizes = ops.abs(terms)
    is_sound = sizes < float("inf")
    mean = ops.where(is_sound, _MOMENTUM * mean + (1 - _MOMENTUM) * sizes, mean)
    # Dividing by the mass undoes the mean's start at zero.
    mass = ops.where(is_sound, _MOMENTUM * mass + (1 - _MOMENTUM), mass)
    return ops.stack([ops.where(mean > 1e-30, mass / mean, 1), mean, mass, unused])


def dwa(state: Any, terms: Any, rows: Any, is_new_epoch: Any) -> Any:
    """The factors are a softmax of each term's last epoch over the one before, with a mean of 1."""

    def after_epoch() -> Any:
        _, total, seen, before = ops.unstack(state, 4)
        last = ops.abs(total) / ops.maximum(seen, 1)
        ratios = ops.where(before > 1e-30, last / before, 1)
        factors = ops.softmax(ratios / _TEMPERATURE) * state.shape[1]
        return ops.stack([factors, ops.zeros_like(total), ops.zeros_like(seen), last])

    factors, total, seen, before = ops.unstack(
        ops.cond(is_new_epoch, after_epoch, lambda: state), 4
    )
    is_sound = ops.isfinite(terms)
    total, seen = total + ops.where(is_sound, terms * rows, 0), seen + ops.where(is_sound, rows, 0)
    return ops.stack([factors, total, seen, before])
