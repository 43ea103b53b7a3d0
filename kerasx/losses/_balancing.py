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
    sizes = abs(terms)
    # The mass is the running mean of ones. Dividing by it undoes the mean's start at zero.
    seen, means = ops.stack([sizes, ops.ones_like(sizes)]), state[1:3]
    means = ops.where(sizes < float("inf"), _MOMENTUM * means + (1 - _MOMENTUM) * seen, means)
    size, mass = means[:1], means[1:]
    return ops.concatenate([ops.where(size > 1e-30, mass / size, state[:1]), means, state[3:]])


def dwa(state: Any, terms: Any, rows: Any, is_new_epoch: Any) -> Any:
    """The factors are a softmax of each term's last epoch over the one before, with a mean of 1."""

    def after_epoch() -> Any:
        total, seen, before = state[1], state[2], state[3]
        last = ops.abs(total) / ops.maximum(seen, 1)
        ratios = ops.where(before > 1e-30, last / before, 1)
        factors = ops.softmax(ratios / _TEMPERATURE) * state.shape[1]
        return ops.stack([factors, ops.zeros_like(total), ops.zeros_like(seen), last])

    begun = ops.cond(is_new_epoch, after_epoch, lambda: state)
    sums = begun[1:3] + rows * ops.stack([terms, ops.ones_like(terms)])
    sums = ops.where(abs(terms) < float("inf"), sums, begun[1:3])
    return ops.concatenate([begun[:1], sums, begun[3:]])
