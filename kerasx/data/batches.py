"""Batches of arrays, in an order that survives a restart."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from kerasx._messages import check_choice, check_int
from kerasx.data._columns import Rows
from kerasx.data._rows import RowFeed, Transform


class Batches(RowFeed):
    """Batches of arrays whose order and augmentation depend only on a seed and the run's position.

    Keras's own shuffle starts over in every `fit`, and has no place for augmentation.

    Examples:
        >>> x, y = np.arange(10.0).reshape(5, 2), np.arange(5)
        >>> data = kerasx.data.Batches(x, y, batch_size=2, seed=0)
        >>> [len(labels) for _, labels in data]
        [2, 2, 1]

    Args:
        x: Any array, table or tensor that `fit` takes, or a tuple, list or dict of them. Memory
            maps are read a batch at a time.
        y: Labels, in any such structure.
        sample_weight: One weight for each row, or a structure like `y`.
        batch_size: Rows in a batch.
        shuffle: Whether each pass has a new order. `"batch"` only reorders the rows within each
            batch. The `shuffle` of `fit` has no effect.
        seed: Fixes the order and the generators given to `transform`. By default it is drawn from
            the generator that `keras.utils.set_random_seed` seeds. A state keeps it.
        drop_remainder: Whether to leave out a last, short batch.
        transform: A function `(batch, rng) -> batch`. `batch` is `x`, `(x, y)` or
            `(x, y, sample_weight)`, and `rng` a NumPy generator of this batch's own.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = 32,
        shuffle: bool | Literal["batch"] = True,
        seed: int | None = None,
        drop_remainder: bool = False,
        transform: Transform | None = None,
    ) -> None:
        self.batch_size = check_int("batch_size", batch_size)
        check_choice("shuffle", shuffle, (True, False, "batch"))
        self.shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self.drop_remainder = drop_remainder
        super().__init__(_parts(x, y, sample_weight), seed, transform)
        if not len(self):
            raise ValueError(
                f"With `drop_remainder=True`, `batch_size` can't exceed the {self._rows} rows. "
                f"Received: batch_size={batch_size}"
            )

    def pass_length(self, number: int) -> int:
        whole, remainder = divmod(self._rows, self.batch_size)
        return whole + bool(remainder and not self.drop_remainder)

    def plan_pass(self, rng: np.random.Generator) -> Callable[[int], Rows]:
        order = rng.permutation(self._rows) if self.shuffle else None

        def rows_of(index: int) -> Rows:
            span = slice(index * self.batch_size, (index + 1) * self.batch_size)
            if order is None:
                return span
            return span.start + order[span].argsort() if self.shuffle == "batch" else order[span]

        return rows_of

    def _kerasx_settings(self) -> dict[str, Any]:
        return {**super()._kerasx_settings(), "drop_remainder": self.drop_remainder}

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "batch_size": self.batch_size, "shuffle": self.shuffle}


def _parts(x: Any, y: Any, sample_weight: Any) -> dict[str, Any]:
    if y is None and sample_weight is not None:
        raise ValueError("`sample_weight` needs labels. Received: y=None")
    optional = {"y": y, "sample_weight": sample_weight}
    return {"x": x, **{name: part for name, part in optional.items() if part is not None}}
