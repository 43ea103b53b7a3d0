"""Writes one state at a time, from a copy, while training goes on."""

import concurrent.futures
import os
import threading
import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from kerasx.checkpoints._storage._codec import Arrays

# One thread doesn't fill the memory bus, but small arrays aren't worth handing over.
_COPY_THREADS = min(os.cpu_count() or 1, 4)
_WORTH_A_THREAD = 1 << 20


class Writer:
    _all: ClassVar[weakref.WeakSet["Writer"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._buffers: Arrays = {}
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._all.add(self)

    @classmethod
    def settle(cls) -> None:
        """Waits for this process's writes, also those of a `fit` that raised."""
        for writer in list(cls._all):
            writer._join()

    def copy(self, arrays: Arrays) -> Arrays:
        """Copies into the buffers of the save before, once that is written."""
        self.wait()
        spare, self._buffers = self._buffers, {}
        for key, values in arrays.items():
            buffer = spare.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
                buffer = np.empty(values.shape, values.dtype)
            self._buffers[key] = buffer
        _copy(arrays, self._buffers)
        return self._buffers

    def start(self, write: Callable[[], None]) -> None:
        """Runs `write` in the background, after the write before it."""
        previous = self._thread

        def run() -> None:
            if previous:
                previous.join()
            try:
                if self._failure is None:
                    write()
            except BaseException as failure:
                self._failure = failure

        # Not a daemon: a process that exits finishes the write first.
        self._thread = threading.Thread(target=run, name="kerasx-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        self._join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            failure.add_note("Saving a checkpoint failed. The earlier ones are whole.")
            raise failure

    def _join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()


def _copy(sources: Arrays, targets: Arrays) -> None:
    with concurrent.futures.ThreadPoolExecutor(_COPY_THREADS) as pool:
        copies = []
        for key, values in sources.items():
            if values.nbytes >= _WORTH_A_THREAD:
                copies.append(pool.submit(np.copyto, targets[key], values))
            else:
                np.copyto(targets[key], values)
        for copy in copies:
            copy.result()
