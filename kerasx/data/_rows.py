"""The base of feeds that take seeded selections of rows from arrays."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._model import _arrays
from kerasx.data._feed import Feed
from kerasx.data._share import Share

Transform = Callable[[Any, np.random.Generator], Any]

# Each use of the seed draws from a stream of its own.
_ORDER, _TRANSFORM = 0, 1


class RowFeed(Feed):
    """Validates the arrays and gathers batches. A subclass says which rows each batch has."""

    batch_size: int

    def __init__(self, parts: dict[str, Any], seed: int | None, transform: Transform | None):
        super().__init__(seed)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"`transform` must be a function of (batch, rng). Received: transform={transform!r}"
            )
        self._data = _as_arrays(parts)
        self._is_flat = all(isinstance(part, np.ndarray) for part in self._data)
        self._rows = len(keras.tree.flatten(self._data)[0])
        self._transform = transform

    @abc.abstractmethod
    def plan_pass(self, rng: np.random.Generator) -> Callable[[int], slice | np.ndarray]:
        """Draws one pass, as a function from a batch's index to its rows."""

    def read_pass(self, number: int, start: int) -> Iterator[Any]:
        return self._read(number, start, Share())

    def read_share(self, number: int, start: int) -> Iterator[Any]:
        return self._read(number, start, self._share)

    def take_share(self, share: Share) -> None:
        if self.batch_size % share.replicas:
            raise ValueError(
                f"The batches of a {type(self).__name__} must divide among the {share.replicas} "
                f"devices. Received: batches of {self.batch_size} rows"
            )
        super().take_share(share)

    def _read(self, number: int, start: int, share: Share) -> Iterator[Any]:
        """A process gathers and transforms only its own rows."""
        own_stream = [share.number + 1] if share.shares > 1 else []
        rows_of = self.plan_pass(np.random.default_rng([self.seed, _ORDER, number]))
        for index in range(start, self.pass_length(number) or 0):
            rows = rows_of(index)
            if share.replicas > 1:
                every = np.arange(*rows.indices(self._rows)) if isinstance(rows, slice) else rows
                rows = share.of_rows(every)
            batch = self._gather(rows)
            if self._transform:
                rng = np.random.default_rng([self.seed, _TRANSFORM, number, index, *own_stream])
                batch = _transformed(self._transform, batch, rng)
            yield batch

    def sample(self, index: int) -> Any:
        return next(self.read_pass(self.position.passes, range(len(self))[index]))

    def identity(self) -> dict[str, Any]:
        return {"number of rows": self._rows}

    def contents(self) -> Any:
        return self._data

    def _gather(self, rows: slice | np.ndarray) -> tuple[Any, ...]:
        def gather(array: np.ndarray) -> np.ndarray:
            if array.dtype.kind in "OSU":
                return _as_text(array[rows])
            part = _to_floatx(array[rows])
            # A slice is a view, which a transform must not write through.
            return part.copy() if isinstance(rows, slice) else part

        if self._is_flat:
            return tuple(map(gather, self._data))
        return keras.tree.map_structure(gather, self._data)


def _transformed(transform: Transform, batch: tuple[Any, ...], rng: np.random.Generator) -> Any:
    inputs_only = len(batch) == 1
    result = transform(batch[0] if inputs_only else batch, rng)
    if result is None:
        raise ValueError("`transform` must return the batch, but it returned None.")
    nested_inputs = inputs_only and isinstance(batch[0], tuple)
    if nested_inputs or not isinstance(result, tuple | list):
        result = (result,)
    return keras.tree.map_structure(_to_floatx, keras.tree.lists_to_tuples(result))


def _as_text(array: np.ndarray) -> Any:
    """Keras can't tell the type of a batch of Python strings."""
    is_text = isinstance(array.flat[0], str | bytes)
    if is_text and keras.backend.backend() == "tensorflow":
        return keras.ops.convert_to_tensor(array)
    return array.copy()


def _to_floatx(array: Any) -> Any:
    """As `fit` does with plain arrays."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array


def _as_arrays(parts: dict[str, Any]) -> tuple[Any, ...]:
    arrays = {name: _convert(name, part) for name, part in parts.items()}
    rows = {name: sorted(set(map(len, keras.tree.flatten(part)))) for name, part in arrays.items()}
    if len({count for counts in rows.values() for count in counts}) > 1:
        received = ", ".join(f"{name}: {' and '.join(map(str, n))}" for name, n in rows.items())
        raise ValueError(f"All arrays must have the same number of rows. Received: {received}")
    return tuple(arrays.values())


def _convert(name: str, part: Any) -> Any:
    if isinstance(part, dict) and part:
        return {key: _convert(f"{name}[{key!r}]", item) for key, item in part.items()}
    if isinstance(part, list | tuple) and _holds_arrays(part):
        return tuple(_convert(f"{name}[{index}]", item) for index, item in enumerate(part))
    if _arrays.is_sparse(part):
        raise ValueError(
            f"`{name}` must be dense. Give ragged or sparse batches to `kerasx.data.Resumable`. "
            f"Received: {type(part).__name__}"
        )
    # `asarray` leaves a memory map on the disk.
    array = keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else np.asarray(part)
    if array.ndim == 0 or not len(array):
        received = f"shape {array.shape}" if array.ndim else type(part).__name__
        raise ValueError(
            f"`{name}` must be a dense array with at least one row, or a tuple, list or dict of "
            f"them. Received: {received}"
        )
    return array


def _holds_arrays(items: Sequence[Any]) -> bool:
    """Tells a list of inputs from a list of numbers, such as labels."""
    return any(len(getattr(leaf, "shape", ())) > 0 for leaf in keras.tree.flatten(items[:1]))
