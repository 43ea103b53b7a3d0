"""Any dataset, with a position that a checkpoint can save."""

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


class Resumable(Feed):
    """Wraps a dataset so that a checkpoint can save its position, and go back there.

    Indexable data jumps to the position. A stream is replayed up to it, without training. If the
    source then gives other batches than it gave the saved run, a warning says so.

    While it reads, the global generators of Python, NumPy and PyTorch are seeded for each batch, so
    that shuffling and augmentation that use them come out the same.

    Example:
        >>> def batches_of(epoch):
        ...     for rows in np.random.permutation(len(x)).reshape(-1, 16):
        ...         yield x[rows], y[rows]
        >>> data = kerasx.data.Resumable(batches_of, seed=0)
        >>> save = kerasx.callbacks.ModelCheckpoint("stream", save_freq=3, track=[data])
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
            that `keras.utils.set_random_seed` seeds. A checkpoint keeps it.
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
        self._samples: list[Any] = []
        # The checksum of each pass's first batch, and the one that a restored state expects.
        self._witnesses: dict[int, int] = {}
        self._expected: tuple[int, int] | None = None

    def pass_length(self, number: int) -> int | None:
        return self._source.length(number, (self.seed,))

    def read_pass(self, number: int, start: int) -> Iterator[Any]:
        self._check_witness(number)
        for index, batch in enumerate(self._source.read(number, start, (self.seed,)), start):
            batch = _standardize(batch)
            if index == 0:
                self._witnesses[number] = _checksum(batch)
            yield batch

    def sample(self, index: int) -> Any:
        if not self._samples:
            batches = list(itertools.islice(self._source.read(0, 0, (self.seed,)), 2))
            if not batches:
                raise ValueError(f"`source` has no batches. Received: source={self.source!r}")
            if keras.backend.backend() == "tensorflow":
                # Keras takes a dimension that two batches have in common for a fixed one.
                batches = [batches[0], self._source.vary(batches[-1])]
            self._samples = list(map(_standardize, batches))
        return self._samples[index % len(self._samples)]

    def identity(self) -> dict[str, Any]:
        return {"length": self.pass_length(0)}

    def state_dict(self) -> dict[str, Any]:
        passes, batch = self.position
        last = passes if batch else passes - 1
        witness = (last, self._witnesses[last]) if last in self._witnesses else None
        return {**super().state_dict(), "witness": witness}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        witness = state["witness"]
        self._expected = (
            witness if witness and self._witnesses.get(witness[0]) != witness[1] else None
        )

    def _trained(self) -> Position | None:
        reading = self.reading
        return reading.position() if reading else None

    def _check_witness(self, resumed_pass: int) -> None:
        expected, self._expected = self._expected, None
        if expected is None:
            return
        number, checksum = expected
        if number != resumed_pass and isinstance(self._source, _sources.FunctionSource):
            return  # A finished pass isn't worth making again.
        self._witnesses[number] = checksum
        batch = next(self._source.read(number, 0, (self.seed,)), None)
        if batch is None or _checksum(_standardize(batch)) != checksum:
            warn(
                "The data doesn't give the batches that it gave the saved run, so this run goes on "
                "in another order, or with other augmentation. Give each random step a seed."
            )


def _standardize(batch: Any) -> Any:
    """NumPy arrays in a tuple, which every backend takes. Ragged and sparse parts stay."""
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
    # As a NumPy array, a tensor of strings loses its type. PyTorch wants to be able to write.
    if array.dtype == object:
        return part
    return array.copy() if keras.backend.backend() == "torch" else array


def _checksum(batch: Any) -> int:
    checksum = 0
    for part in keras.tree.flatten(batch):
        if hasattr(part, "detach"):
            part = keras.ops.convert_to_numpy(part)
        if isinstance(part, np.ndarray) and part.dtype != object:
            checksum = zlib.crc32(part.tobytes(), checksum)
        elif getattr(part, "dtype", None) == "string" and hasattr(part, "numpy"):
            checksum = zlib.crc32(repr(part.numpy().tolist()).encode(), checksum)
    return checksum
