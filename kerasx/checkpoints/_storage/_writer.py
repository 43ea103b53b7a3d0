"""Writes one thing at a time, while training goes on."""

import threading
import weakref
from collections.abc import Callable
from typing import ClassVar


class Writer:
    _all: ClassVar[weakref.WeakSet["Writer"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._all.add(self)

    @classmethod
    def settle(cls) -> None:
        """Waits for this process's writes, also those of a `fit` that raised."""
        for writer in list(cls._all):
            writer._join()

    def start(self, write: Callable[[], None]) -> threading.Thread:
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

        # The thread is not a daemon, so that a process that exits finishes the write first.
        thread = threading.Thread(target=run, name="kerasx-checkpoint")
        thread.start()
        self._thread = thread
        return thread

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
