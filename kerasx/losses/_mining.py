"""Finds the semi-hard triplets of a batch, in quadratic memory and without gradients.

Once they are found, the sum of their hinges is linear in the distances. The result is a matrix of
coefficients: +1 for each positive whose hinge is active, and -1 for the negative that it was given.
Negatives at the very same distance share that.
"""

from typing import Any, NamedTuple

from keras import ops

from kerasx.losses import _rows

_INFINITY = float("inf")
# With more positives for an anchor than this, one sort is quicker than a pass for each.
_MOST_PASSES = 24
# Sorting takes a dozen matrices, so a large batch is sorted a block of anchors at a time.
_BLOCK = 512


class Classes(NamedTuple):
    """For each row, where its class is in `order`, the rows sorted by label."""

    order: Any
    start: Any
    size: Any
    rank: Any

    @classmethod
    def of(cls, labels: Any) -> "Classes":
        count = ops.shape(labels)[0]
        order = ops.cast(ops.argsort(labels), "int32")
        place = ops.cast(ops.argsort(order), "int32")
        ordered = ops.take(labels, order)
        is_new = ops.cast(ordered != ops.concatenate([ordered[:1], ordered[:-1]]), "int32")
        number = ops.take(ops.cumsum(is_new), place)
        sizes = ops.segment_sum(ops.ones_like(number), number, count)
        start = ops.take(ops.cumsum(sizes) - sizes, number)
        return cls(order, start, ops.take(sizes, number), place - start)

    @property
    def positives(self) -> Any:
        """Each anchor's number of positives, or zero if it has no negative."""
        return ops.where(self.size < ops.shape(self.size)[0], self.size - 1, 0)


def semihard(distances: Any, labels: Any, classes: Classes, margin: Any) -> tuple[Any, Any]:
    """Returns the coefficients, and the sum of each anchor's hinges."""
    same = labels[:, None] == labels[None, :]
    return ops.cond(
        ops.max(classes.positives) <= _MOST_PASSES,
        lambda: _by_passes(distances, same, classes, margin),
        lambda: _in_blocks(distances, same, classes.positives, margin),
    )


def _by_passes(distances: Any, same: Any, classes: Classes, margin: Any) -> tuple[Any, Any]:
    """Pass `r` deals with the `r`th positive of every anchor at once."""
    count, positives = ops.shape(distances)[0], classes.positives
    rows = ops.arange(count, dtype="int32")
    flat = ops.reshape(distances, (-1,))
    negatives = ops.where(same, -_INFINITY, distances)
    farthest = ops.max(negatives, axis=1)

    def take_pass(number: Any, coefficients: Any, hinges: Any) -> tuple[Any, Any, Any]:
        partner = ops.take(classes.order, classes.start + (classes.rank + number) % classes.size)
        positive = ops.take(flat, rows * count + partner)
        negative = ops.minimum(_rows.least_above(negatives, positive), farthest)
        hinge = positive - negative + margin
        is_active = (number <= positives) & (hinge >= 0)
        active = ops.cast(is_active, distances.dtype)
        coefficients = _rows.move(coefficients, active, negatives, negative, partner)
        return number + 1, coefficients, hinges + ops.where(is_active, hinge, 0)

    passes = ops.max(positives)
    start = ops.ones((), "int32"), ops.zeros_like(distances), ops.zeros_like(farthest)
    _, coefficients, hinges = ops.while_loop(lambda number, *_: number <= passes, take_pass, start)
    return coefficients, hinges


def _in_blocks(distances: Any, same: Any, positives: Any, margin: Any) -> tuple[Any, Any]:
    count = distances.shape[0]
    spans = (
        [slice(at, at + _BLOCK) for at in range(0, count, _BLOCK)] if count else [slice(0, None)]
    )
    blocks = [_by_sorting(distances[s], same[s], positives[s], s.start, margin) for s in spans]
    coefficients, hinges = (ops.concatenate(parts) for parts in zip(*blocks, strict=True))
    return coefficients, hinges


def _by_sorting(
    distances: Any, same: Any, positives: Any, first: int, margin: Any
) -> tuple[Any, Any]:
    """A positive's negative is the next in its row's sorted negatives, or else the last."""
    (height, count), dtype = ops.shape(distances), distances.dtype
    rows = ops.arange(height, dtype="int32")[:, None]
    is_other = ops.arange(count, dtype="int32")[None, :] != rows + first
    is_positive = same & is_other & (positives[:, None] > 0)
    negatives = ops.where(same, -_INFINITY, distances)
    ordered = _rows.sort_rows(negatives)
    # A negative that is only as far as a positive must not be found for it.
    nudged = distances + (ops.abs(distances) * 2**-23 + 1e-37)
    sought = ops.where(same, ops.minimum(nudged, ordered[:, -1:]), distances)
    # The negatives at one distance, and the positives that choose them, get one place.
    places = _rows.search_rows(ordered, sought)
    hinges = distances - _rows.gather_rows(ordered, places) + margin
    is_active = is_positive & (hinges >= 0)
    active = ops.cast(is_active, dtype)
    sizes = _rows.add_up_rows(ops.cast(~same, dtype), places)
    shares = _rows.add_up_rows(active, places) / ops.maximum(sizes, 1)
    coefficients = ops.where(same, active, -_rows.gather_rows(shares, places))
    return coefficients, ops.sum(ops.where(is_active, hinges, 0), axis=1)
