"""One iterator of Keras's over a feed, and how much of it has been trained on."""

import collections
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol


class Position(NamedTuple):
    """Where the next batch comes from."""

    passes: int = 0  # This counts the completed passes over the data.
    batch: int = 0  # This counts the batches taken from the current pass.

    def next_pass(self) -> "Position":
        return Position(self.passes + 1)


class Passes(Protocol):
    def pass_length(self, number: int) -> int | None: ...

    def read_share(self, number: int, start: int) -> Iterator[Any]: ...


class Reading:
    """The rest of one pass, or (under `steps_per_epoch`) pass after pass without end.

    Keras prefetches, on TensorFlow from another thread, so more batches are served than taken.
    """

    def __init__(self, source: Passes, start: Position, one_pass: bool) -> None:
        self.one_pass = one_pass
        # This says whether Keras has ended the epoch that was this one pass.
        self.has_ended = False
        self.served = 0
        self.taken = 0
        self._source = source
        self.start = start
        length = source.pass_length(start.passes) if one_pass else None
        self.length = None if length is None else max(length - start.batch, 0)
        self._pass_starts = [(0, start)]
        self._count = 0
        self._ahead: collections.deque[Any] = collections.deque()
        self._batches: Iterator[Any] = self._read()
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def serve(self) -> Any:
        """The next batch, or None past the end."""
        with self._lock:
            self.served += 1
            self._read_up_to(self.served)
            return self._ahead.popleft() if self._ahead else None

    def read_ahead(self, count: int) -> None:
        with self._lock:
            self._read_up_to(self.taken + count)

    def close(self) -> None:
        """Lets go of the source's iterator, and so of its workers.

        It is dropped and not closed, as TensorFlow's thread may be reading from it.
        """
        self._batches = iter(())

    def available(self, wanted: int) -> int:
        """Returns how many more batches there are after those taken, up to `wanted`."""
        if not self.one_pass:
            return wanted
        if self.length is None and self._count < self.taken + wanted:
            self.read_ahead(wanted)
        total = self._count if self.length is None else self.length
        return max(min(wanted, total - self.taken), 0)

    def position(self) -> Position:
        """The position after the batches taken, however far Keras has prefetched."""
        if self.has_ended:
            return self.start.next_pass()
        begun = (mark for mark in reversed(self._pass_starts) if mark[0] < self.taken)
        first, start = next(begun, (0, self.start))
        position = Position(start.passes, start.batch + self.taken - first)
        if not self.one_pass and position.batch == self._source.pass_length(start.passes):
            return position.next_pass()
        return position

    def _read_up_to(self, count: int) -> None:
        # The prefetching thread's failure is raised again, or it would look like the end of the
        # pass.
        if self._failure and count > self._count:
            raise self._failure
        try:
            for batch in itertools.islice(self._batches, max(count - self._count, 0)):
                self._ahead.append(batch)
                self._count += 1
        except BaseException as failure:
            self._failure = failure
            raise

    def _read(self) -> Iterator[Any]:
        position = self.start
        while True:
            before = self._count
            yield from self._source.read_share(*position)
            if self._count == before and not position.batch:
                raise ValueError(f"The data has no batches in pass {position.passes}.")
            if self.one_pass:
                return
            position = position.next_pass()
            self._pass_starts.append((self._count, position))
