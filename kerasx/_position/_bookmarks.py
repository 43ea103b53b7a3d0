"""Takes bookmarks while the training data is read, and begins a pass at one."""

import time
from collections.abc import Iterator
from typing import Any

import keras

from kerasx import _keras
from kerasx._keras import _adapters
from kerasx._position._sources.base import Bookmark, Open, Source
from kerasx._position._sources.tf_data import TFDataSource
from kerasx._state._fingerprint import fingerprint

_END = object()
# The first bookmark waits until one of this many seconds would be paid for.
_USUAL_COST = 2e-4


class Bookmarks:
    """Most data is read ahead of the training, so its bookmarks are taken now and then.

    Each counts once its batch is trained on. A `tf.data` iterator has its own read-ahead in its
    snapshot, which is taken when a state is saved.

    Attributes:
        is_paused: Whether none are taken, as during a replay.
        has_failed: Whether the pass that was begun at a bookmark has given other batches.
        seconds_read: The time that the data has taken to give its batches, if that can be seen.
    """

    def __init__(self, source: Source, loop: _keras.EpochLoop) -> None:
        self.is_paused = self.has_failed = False
        self._source, self._loop = source, loop
        self._ahead: dict[int, Bookmark] = {}
        self._iterator: Iterator[Any] | None = None
        self._opened: Iterator[Any] | None = None
        self._start: Bookmark | None = None
        is_tf_data = isinstance(source, TFDataSource)
        self._item_size = loop.steps_per_execution if _adapters.stacks_tf_batches(loop) else 1
        self._waits_for_save = is_tf_data and self._item_size == 1 and not loop.reads_ahead
        self.undo = source.follow(loop, self._read)
        self.seconds_read: float | None = 0.0 if self.undo and not source.is_threaded else None

    def close(self) -> None:
        """A `tf.data` iterator that still runs Python code would hang the interpreter's exit."""
        self._iterator = self._opened = None
        if self.undo:
            self.undo()

    def begin_pass(self) -> None:
        self._ahead, self._iterator = {}, None

    def begin_at(self, bookmark: Bookmark) -> None:
        """Makes the next pass begin there."""
        self._start = bookmark
        self._source.prepare(bookmark)
        if bookmark.is_at_save and self._item_size == 1:
            # No batch is read after such a bookmark, and Keras opens data only to read it.
            self._opened = self._open(self._source.open)
        if self.has_failed:
            self._opened = self._start = None

    def trained_past(self, batches: int) -> Bookmark | None:
        return self._ahead.pop(batches, None)

    def for_save(self, batches: int) -> Bookmark | None:
        if not (self._waits_for_save and self._iterator):
            return None
        with self._source.budget.spending():
            return self._source.bookmark(self._iterator, batches)

    def _open(self, open_: Open) -> Iterator[Any]:
        try:
            return open_(self._start)
        except Exception:
            if not self._start:
                raise
            # Another release of the data's library may have made the bookmark.
            self.has_failed = True
            return open_(None)

    def _read(self, open_: Open) -> Iterator[Any]:
        iterator, self._opened = self._opened or self._open(open_), None
        start, self._start = self._start, None
        if self._waits_for_save:
            self._iterator = iterator
            return iterator
        return self._batches(iterator, start, self._ahead)

    def _batches(
        self, iterator: Iterator[Any], start: Bookmark | None, ahead: dict[int, Bookmark]
    ) -> Iterator[Any]:
        count = start.batches if start else 0
        while True:
            bookmark = None if start else self._take(iterator, count)
            began = time.perf_counter()
            batch = next(iterator, _END)
            if self.seconds_read is not None:
                self.seconds_read += time.perf_counter() - began
            if start and start.checksum is not None:
                self.has_failed |= batch is _END or start.checksum != checksum_of(batch)
            if batch is _END:
                return
            if bookmark:
                ahead[count] = bookmark
                if not self._source.is_threaded:
                    with self._source.budget.spending():
                        bookmark.checksum = checksum_of(batch)
            start, count = None, count + self._item_size
            yield batch

    def _take(self, iterator: Iterator[Any], batches: int) -> Bookmark | None:
        budget = self._source.budget
        if self.is_paused or not budget.allows(_USUAL_COST):
            return None
        if not batches or batches % self._loop.steps_per_execution:
            return None
        with budget.spending():
            return self._source.bookmark(iterator, batches)


def checksum_of(batch: Any) -> int:
    return fingerprint(list(map(_keras.narrowed, keras.tree.flatten(batch))))
