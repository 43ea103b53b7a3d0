"""Batches of a few rows from each of a few classes, as metric learning needs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kerasx._messages import check_int
from kerasx.data._labels import as_labels, classes_of
from kerasx.data._rows import RowFeed, Transform
from kerasx.data._share import Share


class ClassBalanced(RowFeed):
    """Batches `(x, labels)` of `classes_per_batch` classes, with `samples_per_class` rows of each.

    Classes take turns in a random order, whatever their size, and so do the rows of a class. A
    class with too few rows gives all that it has, and repeats them. As with `Batches`, the order
    depends only on the seed and the run's position.

    Examples:
        >>> labels = np.arange(len(x)) % 10
        >>> data = kerasx.data.ClassBalanced(x, labels, classes_per_batch=3, samples_per_class=2)
        >>> np.unique(data[0][1], return_counts=True)[1]
        array([2, 2, 2])

    Args:
        x: An array, or a tuple, list or dict of them.
        labels: The class of each row. Text, and numbers that need more than 32 bits, are served
            as their ranks among the sorted labels.
        classes_per_batch: Classes in a batch.
        samples_per_class: Rows of each.
        steps: Batches in an epoch. By default, enough to hold as many rows as there are.
        seed: As in `Batches`.
        transform: As in `Batches`.
        shuffle: False serves the same batches in every epoch, as validation needs.
    """

    def __init__(
        self,
        x: Any,
        labels: Any,
        *,
        classes_per_batch: int,
        samples_per_class: int,
        steps: int | None = None,
        seed: int | None = None,
        transform: Transform | None = None,
        shuffle: bool = True,
    ) -> None:
        labels = as_labels(labels)
        self._classes, self._sizes = classes_of(labels)
        self.classes_per_batch = _check_class_count(
            "classes_per_batch", classes_per_batch, self._sizes
        )
        self.samples_per_class = check_int("samples_per_class", samples_per_class)
        self.batch_size = self.classes_per_batch * self.samples_per_class
        self.shuffle = shuffle
        served = labels if _survives_32_bits(labels) else self._classes
        super().__init__({"x": x, "labels": served}, seed, transform)
        enough = -(-self._rows // self.batch_size)
        self.steps = enough if steps is None else check_int("steps", steps)

    def pass_length(self, number: int) -> int:
        return self.steps

    def _read(self, number: int, start: int, share: Share) -> Iterator[Any]:
        return super()._read(number if self.shuffle else 0, start, share)

    def plan_pass(self, rng: np.random.Generator) -> Callable[[int], slice | np.ndarray]:
        sizes, width = self._sizes, self.classes_per_batch
        rows = np.lexsort((rng.random(self._rows), self._classes))
        starts = np.cumsum(sizes) - sizes
        # In each round the classes are dealt into batches, and the odd ones sit it out.
        per_round = len(sizes) // width
        rounds = np.tile(np.arange(len(sizes), dtype="int32"), (-(-self.steps // per_round), 1))
        dealt = rng.permuted(rounds, axis=1)[:, : per_round * width]
        is_dealt = np.zeros(rounds.shape, bool)
        np.put_along_axis(is_dealt, dealt, True, axis=1)
        turns = np.take_along_axis(is_dealt.cumsum(axis=0) - 1, dealt, axis=1).reshape(-1, width, 1)
        classes = dealt.reshape(-1, width, 1)

        def rows_of(index: int) -> np.ndarray:
            ranks = turns[index] * self.samples_per_class + np.arange(self.samples_per_class)
            return rows[starts[classes[index]] + ranks % sizes[classes[index]]].ravel()

        return rows_of

    def identity(self) -> dict[str, Any]:
        names = ("classes_per_batch", "samples_per_class", "steps")
        return {**super().identity(), **{name: getattr(self, name) for name in names}}


def sample_classes(labels: Any, num_classes: int, *, seed: int | Sequence[int]) -> np.ndarray:
    """Draws some classes, each as likely as any other.

    Examples:
        >>> labels = np.array(list("abcabc"))
        >>> len(set(labels[kerasx.data.sample_classes(labels, 2, seed=0)]))
        2

    Args:
        labels: The class of each row.
        num_classes: How many to draw.
        seed: A number or several, such as `(0, epoch)`. The draw depends on nothing else.

    Returns:
        The indices of all the rows of those classes, in ascending order.
    """
    classes, sizes = classes_of(labels)
    count = _check_class_count("num_classes", num_classes, sizes)
    parts = seed if isinstance(seed, Iterable) else [seed]
    rng = np.random.default_rng([check_int("seed", part, minimum=0) for part in parts])
    return np.flatnonzero(np.isin(classes, rng.choice(len(sizes), count, replace=False)))


def _survives_32_bits(labels: np.ndarray) -> bool:
    narrow = {"b": "bool", "i": "int32", "u": "int32", "f": "float32"}.get(labels.dtype.kind)
    return narrow is not None and bool(np.all(labels.astype(narrow) == labels))


def _check_class_count(name: str, count: int, sizes: np.ndarray) -> int:
    if check_int(name, count) > len(sizes):
        raise ValueError(
            f"`{name}` can't exceed the {len(sizes)} classes in `labels`. Received: {name}={count}"
        )
    return int(count)
