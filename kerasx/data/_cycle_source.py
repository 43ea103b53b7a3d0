"""A source whose passes are the epochs of `fit_cycles`, with new data in each cycle."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx import _generators
from kerasx.data import _sources
from kerasx.data._feed import Feed
from kerasx.data._sources.base import Key, Source, replay
from kerasx.data.batches import Batches


class CycleSource(Source):
    is_drawn_anew = True

    def __init__(
        self,
        make_data: Callable[[int], Any],
        epochs_per_cycle: int,
        steps_per_epoch: int | None,
        batch_size: int | None,
        shuffle: bool,
    ) -> None:
        self.epochs_per_cycle = epochs_per_cycle
        self._make_data, self._steps = make_data, steps_per_epoch
        self._batch_size, self._shuffle = batch_size, shuffle
        self._key: Key = ()
        self._source: Source | None = None
        self._is_one_shot = self._is_spent = False
        # With `steps_per_epoch`: the cycle's passes in a row, and how many batches are gone.
        self._chain: Iterator[Any] | None = None
        self._chained = 0

    def length(self, number: int, seed: Key) -> int | None:
        cycle, epoch = divmod(number, self.epochs_per_cycle)
        return self._steps or self._draw(cycle, seed).length(epoch, self._key)

    def read(self, number: int, start: int, seed: Key) -> Iterator[Any]:
        cycle, epoch = divmod(number, self.epochs_per_cycle)
        if self._steps is None:
            return self._read_pass(cycle, epoch, start, seed)
        return self._read_steps(cycle, epoch * self._steps + start, self._steps - start, seed)

    def vary(self, batch: Any) -> Any:
        return self._source.vary(batch) if self._source else batch

    def _draw(self, cycle: int, seed: Key, again: bool = False) -> Source:
        key = (*seed, cycle)
        if self._source is None or key != self._key or again:
            self._source = None  # So that two cycles' data are never held at once.
            self._chain = self._chain if key == self._key else None
            with _generators.seeded(key):
                data = self._as_dataset(self._make_data(cycle))
            is_shuffled = isinstance(data, keras.utils.PyDataset) and not isinstance(data, Feed)
            self._source = _sources.adapt(data, self._shuffle and is_shuffled, lambda: None)
            self._key, self._is_one_shot, self._is_spent = key, isinstance(data, Iterator), False
        return self._source

    def _as_dataset(self, data: Any) -> Any:
        parts = keras.tree.flatten(data)
        if not (isinstance(data, tuple) or all(hasattr(part, "shape") for part in parts)):
            if data is None or (callable(data) and not hasattr(data, "__iter__")):
                raise TypeError(
                    "`make_data` must return what `fit` takes as `x`, or a tuple of arrays. "
                    f"Received: {data!r}"
                )
            return data
        arrays = keras.utils.unpack_x_y_sample_weight(data) if isinstance(data, tuple) else [data]
        return Batches(*arrays, batch_size=self._batch_size or 32, shuffle=self._shuffle)

    def _read_pass(self, cycle: int, number: int, start: int, seed: Key) -> Iterator[Any]:
        # A generator can be read only once.
        source = self._draw(cycle, seed, again=self._is_one_shot and self._is_spent)
        self._is_spent = True
        is_empty = not start
        for batch in source.read(number, start, self._key):
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError(f"`make_data({cycle})` has no batches. A generator must be a new one.")

    def _read_steps(self, cycle: int, offset: int, count: int, seed: Key) -> Iterator[Any]:
        self._draw(cycle, seed)
        if self._chain is None or self._chained != offset:
            self._chain, self._chained = self._passes_from(cycle, offset, seed), offset
        for batch in itertools.islice(self._chain, count):
            self._chained += 1
            yield batch

    def _passes_from(self, cycle: int, offset: int, seed: Key) -> Iterator[Any]:
        source, first = self._draw(cycle, seed), 0
        while (length := source.length(first, self._key)) and offset >= length:
            first, offset = first + 1, offset - length

        def passes(start: int) -> Iterator[Any]:
            for number in itertools.count(first):
                yield from self._read_pass(cycle, number, start * (number == first), seed)

        return passes(offset) if length else replay(passes(0), offset)
