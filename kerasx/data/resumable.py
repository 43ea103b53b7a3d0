"""Any dataset, with a position that `ModelCheckpoint` can save."""

import inspect
import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasx._messages import warn
from kerasx.data import _sources
from kerasx.data._feed import Feed
from kerasx.data._reading import Position

_MORE_THAN_IS_PREFETCHED = 4096
_VALUES_CHECKED = 1024


class Resumable(Feed):
    """Wraps a dataset so that `ModelCheckpoint` can save its position, and go back there.

    Indexable data jumps to the position. A stream is replayed up to it, without training. If the
    source then gives other batches than it gave the saved run, a warning says so.

    While it reads, the global generators of Python, NumPy and PyTorch are seeded for each batch, so
    that shuffling and augmentation that use them come out the same.

    Examples:
        >>> def batches_of(epoch):
        ...     for rows in np.random.permutation(len(x)).reshape(-1, 16):
        ...         yield x[rows], y[rows]
        >>> data = kerasx.data.Resumable(batches_of, seed=0)
        >>> save = kerasx.callbacks.ModelCheckpoint("stream", save_freq=3)
        >>> model.fit(data, epochs=2, callbacks=[save], verbose=0).epoch
        [0, 1]

    Args:
        source: A `tf.data.Dataset`, a `PyDataset`, a Grain dataset or loader, a PyTorch
            `DataLoader`, any other iterable of batches, or a function from the epoch to one of
            these. With `steps_per_epoch`, the function is called when its last result is used up,
            with the number of passes so far.
        shuffle: Whether to take a `PyDataset`'s batches in a new order in each pass. The `shuffle`
            of `fit` has no effect.
        seed: Fixes that order and the global generators. By default it is drawn from the generator
            that `keras.utils.set_random_seed` seeds. A state keeps it.
    """

    def __init__(self, source: Any, *, shuffle: bool = False, seed: int | None = None) -> None:
        super().__init__(seed)
        if isinstance(source, Iterator):
            raise TypeError(
                "`source` must be able to start over, which an iterator or a generator can't. Pass "
                f"a function from the epoch to a new one. Received: source={source!r}"
            )
        self.source = source
        self._source = _sources.adapt(source, shuffle, self._trained)
        self.first_pass = 0  # This is the pass that `sample` reads from.
        self._samples: list[Any] = []
        # These are the checksums of recent batches, and of the batch that a restored state expects.
        self._checksums: dict[Position, int] = {}
        self._first_checksums: dict[Position, int] = {}
        self._expected: tuple[Position, int] | None = None

    def pass_length(self, number: int) -> int | None:
        return self._source.length(number, (self.seed,))

    def read_pass(self, number: int, start: int) -> Iterator[Any]:
        expected, self._expected = self._expected, None
        if expected and expected[0] == (number, start - 1):
            batches = self._read(number, start - 1)
            self._compare(next(batches, None), *expected)
            return batches
        if expected and not self._source.is_drawn_anew:
            self._compare(next(self._read(*expected[0]), None), *expected)
        return self._read(number, start)

    def sample(self, index: int) -> Any:
        if not self._samples:
            batches = list(itertools.islice(self._source.read(self.first_pass, 0, (self.seed,)), 2))
            if not batches:
                raise ValueError(f"`source` has no batches. Received: source={self.source!r}")
            if keras.backend.backend() == "tensorflow":
                # Keras takes a dimension that two batches have in common for a fixed one.
                batches = [batches[0], self._source.vary(batches[-1])]
            self._samples = list(map(_standardize, batches))
        return self._samples[index % len(self._samples)]

    def identity(self) -> dict[str, Any]:
        return self._source.identity(0, (self.seed,))

    def _kerasx_settings(self) -> dict[str, Any]:
        draw = self.source if inspect.isroutine(self.source) else None
        size = getattr(self.source, "batch_size", None)
        return {**super()._kerasx_settings(), "source": draw, "batch_size": size}

    def contents(self) -> Any:
        return self.source

    def state_dict(self) -> dict[str, Any]:
        passes, batch = self.position
        if not batch and passes:
            # A stream's finished pass is checked by its first batch, the only one cheap to reread.
            passes -= 1
            batch = (self._source.jumps and self.pass_length(passes)) or 1
        last = Position(passes, batch - 1)
        checksum = self._checksum_at(last)
        return {**super().state_dict(), "witness": None if checksum is None else [*last, checksum]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._expected = None
        if state["witness"] and not self.has_other_batches:
            *place, checksum = state["witness"]
            if self._checksum_at(Position(*place)) != checksum:
                self._expected = Position(*place), checksum

    def _trained(self) -> Position | None:
        reading = self.reading
        return reading.position() if reading else None

    def _read(self, number: int, start: int) -> Iterator[Any]:
        for index, batch in enumerate(self._source.read(number, start, (self.seed,)), start):
            batch = _standardize(batch)
            checksums = self._checksums if index else self._first_checksums
            checksums[Position(number, index)] = _checksum(batch)
            if len(checksums) > _MORE_THAN_IS_PREFETCHED:
                del checksums[next(iter(checksums))]
            yield batch

    def _checksum_at(self, position: Position) -> int | None:
        return self._checksums.get(position, self._first_checksums.get(position))

    def _compare(self, batch: Any, position: Position, checksum: int) -> None:
        if batch is None or self._checksum_at(position) != checksum:
            warn(
                "The data doesn't give the batches that it gave the saved run, so this run goes on "
                "in another order, or with other augmentation. Each random step needs a seed, and "
                "must not depend on the batches read before it."
            )


def _standardize(batch: Any) -> Any:
    """Returns a batch as NumPy arrays, which every backend takes. Ragged and sparse parts stay."""
    batch = keras.tree.map_structure(_to_numpy, keras.tree.lists_to_tuples(batch))
    return batch if isinstance(batch, tuple | dict) else (batch,)


def _to_numpy(part: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(part, torch.Tensor):
        is_native = keras.backend.backend() == "torch"
        return part if is_native else part.numpy(force=True)
    is_dense = hasattr(part, "__array__") and not hasattr(part, "row_splits")
    if not is_dense or isinstance(part, np.ndarray):
        return part
    array = np.asarray(part)
    # A tensor of strings stays a tensor, as a NumPy array would lose its type. Other arrays are
    # copied on PyTorch, which wants to be able to write to them.
    if array.dtype == object:
        return part
    return array.copy() if keras.backend.backend() == "torch" else array


def _checksum(batch: Any) -> int:
    """Returns a checksum of evenly spaced values of the batch, which costs next to nothing."""
    checksum = 0
    for part in keras.tree.flatten(batch):
        is_torch = hasattr(part, "detach")
        if is_torch or (isinstance(part, np.ndarray) and part.dtype != object):
            values = part.reshape(-1)
            values = values[:: len(values) // _VALUES_CHECKED + 1]
            values = keras.ops.convert_to_numpy(values) if is_torch else values
            checksum = zlib.crc32(values.tobytes(), checksum)
        elif getattr(part, "dtype", None) == "string" and hasattr(part, "numpy"):
            checksum = zlib.crc32(repr(part.numpy().tolist()).encode(), checksum)
    return checksum
