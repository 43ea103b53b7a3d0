"""How much of each term's gradient goes into an update, worked out on their Gram matrix.

A method projects each term's gradient, and the update is the sum of the projections. A projection
adds multiples of the other gradients, so each method gives a matrix of those, for unit gradients.
"""

import functools
from typing import Any

import numpy as np
from keras import ops

AGGREGATIONS = ("sum", "pcgrad", "upgrad")
_ORDERS = 64
# The ridge keeps UPGrad's equations solvable when gradients are parallel, and the tolerance keeps
# rounding errors from passing for conflicts.
_RIDGE, _TOLERANCE = 1e-5, 1e-6


def norms_and_cosines(gram: Any) -> tuple[Any, Any]:
    """A gradient of zero has a cosine of zero with all. After an overflow, all count as zero."""
    gram = ops.where(ops.all(ops.isfinite(gram)), gram, 0)
    norms = ops.sqrt(ops.sum(gram * ops.eye(gram.shape[0], dtype=gram.dtype), axis=1))
    divisors = _divisors(norms)
    return norms, gram / divisors[:, None] / divisors[None, :]


def term_factors(aggregation: str, norms: Any, cosines: Any, step: Any) -> Any:
    """The factor of each gradient in the update. It is exactly one if no two conflict."""
    added = _pcgrad(cosines, step) if aggregation == "pcgrad" else _upgrad(cosines)
    return 1 + ops.sum(added * norms[:, None], axis=0) / _divisors(norms)


def _divisors(norms: Any) -> Any:
    return ops.where(norms > 0, norms, 1)


def _pcgrad(cosines: Any, step: Any) -> Any:
    """Each gradient loses its part against each of the others in turn, in a shuffled order."""
    count, added = cosines.shape[0], ops.zeros_like(cosines)
    order = ops.take(orders(count), ops.cast(step, "int32") % _ORDERS, axis=0)
    for other in ops.unstack(ops.one_hot(order, count, dtype=cosines.dtype), count - 1, axis=1):
        added = added + ops.relu(-(cosines + added @ cosines) * other)
    return added


@functools.cache
def orders(count: int) -> np.ndarray:
    """Returns the other terms' order, by step and term. A fixed table needs no random state."""
    others = [[each for each in range(count) if each != term] for term in range(count)]
    return np.random.default_rng(0).permuted(np.array([others] * _ORDERS, "int32"), axis=2)


def _upgrad(cosines: Any) -> Any:
    """Each gradient moves to the nearest direction that conflicts with none.

    That is a non-negative least squares problem for each term. Each round guesses which gradients
    are added, and solves for their multiples (block principal pivoting, Judice and Pires 1994).
    """
    count, dtype = cosines.shape[0], cosines.dtype
    identity = ops.eye(count, dtype=dtype)
    ridged = cosines + _RIDGE * identity

    def improve(number: Any, used: Any, added: Any, wrong: Any) -> tuple[Any, ...]:
        # Changing all wrong guesses at once is quick but can cycle. Changing the first can't.
        allowed = ops.cast(ops.where(number < count, count, 1), dtype)
        used = ops.abs(used - wrong * ops.cast(ops.cumsum(wrong, axis=1) <= allowed, dtype))
        systems = ridged * used[:, :, None] * used[:, None, :] + identity * (1 - used)[:, None, :]
        added = ops.reshape(ops.solve(systems, (-cosines * used)[:, :, None]), (count, count))
        slack = ops.where(used > 0, added, cosines + added @ ridged + _TOLERANCE)
        return number + 1, used, added, ops.cast(slack < 0, dtype) * (1 - identity)

    def is_unsettled(number: Any, used: Any, added: Any, wrong: Any) -> Any:
        return ops.logical_and(ops.any(wrong > 0), number < 16 * count)

    nothing = ops.zeros_like(cosines)
    start = ops.zeros((), "int32"), nothing, nothing, ops.cast(cosines < 0, dtype)
    return ops.relu(ops.while_loop(is_unsettled, improve, start)[2])
