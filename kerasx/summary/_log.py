"""What one `fit` or `evaluate` writes to a log folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kerasx import _keras
from kerasx._fit._clock import Clock
from kerasx._messages import warn
from kerasx._model import _processes
from kerasx.summary import _encoding, _listening
from kerasx.summary._encoding import Series, Summary
from kerasx.summary._event_files import EventFile, Moment, cut_after, holds_run
from kerasx.summary._native import UNKNOWN_STEP, Catcher

TRAIN, VALIDATION = "train", "validation"


class Log:
    """Listens to callbacks from the start, but touches the folder only once it is opened."""

    def __init__(
        self, paths: dict[str, str], clock: Clock, audience: int, is_own_loop: bool
    ) -> None:
        """`paths` says where the folders `TRAIN` and `VALIDATION` are."""
        self.is_open = False
        self._paths, self._clock, self._is_own_loop = paths, clock, is_own_loop
        self._folder, self._moment, self._step = TRAIN, Moment(0, 0), 0
        self._files: dict[str, EventFile] = {}
        self._first_steps: dict[str, int] = {}
        self._early: list[tuple[int, str, dict[str, Any]]] = []
        self._warned: set[str] = set()
        self._is_chief = _processes.is_chief()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(_listening.between_steps(self._hear, audience, is_own_loop))
        self._has_caught = self._is_muted = False
        self._lent: dict[str, Catcher] = {}

    def catch_native(self) -> None:
        """Takes callbacks' calls of `tf.summary` too, unless those have a writer already."""
        import tensorflow as tf

        if tf.summary.should_record_summaries():
            return
        self._catcher = Catcher()
        self._stack.enter_context(self._catcher.as_default(self._hear_native))

    def native_writer(self, folder: str) -> Any:
        """A writer of TensorFlow's whose events join this log's, so that a resume cuts them too."""
        if folder not in self._lent:
            self._lent[folder] = Catcher()
            self._stack.callback(self._lent[folder].writer.close)
        return self._lent[folder].writer

    @contextlib.contextmanager
    def in_step(self, is_logged: bool) -> Iterator[None]:
        """Wraps a step on PyTorch, where layers can call `tf.summary` as callbacks do."""
        self._take_caught()
        self._is_muted = not is_logged
        try:
            yield
        finally:
            self._is_muted = False

    def has_events(self, folder: str = TRAIN) -> bool:
        return any(Path(self._paths[folder]).glob("events.out.tfevents.*"))

    def open(self, run: str, last_steps: dict[str, int]) -> None:
        """Opens the log. In each folder of `last_steps`, events after that step are dropped."""
        self._take_caught()
        clock, self._run, self.is_open = self._clock, run, True
        for folder, last in last_steps.items() if self._is_chief else ():
            path = self._paths[folder]
            if _keras.is_remote(path) or holds_run(path):
                self._first_steps[folder] = last + 1 if last else 0
            cut_after(path, run, Moment(clock.step, clock.epoch))
            if self.has_events(folder):
                self._file(folder).flush()
        self._moment, self._step = Moment(clock.step + 1, clock.epoch), clock.step
        # A run resumed within an epoch has already written the early hooks' events.
        for step, folder, content in [] if clock.batch else self._early:
            self._write(step, folder, **content)

    def move(self, *, steps_ahead: int = 0, epochs_ahead: int = 0) -> None:
        """Says how far the clock must still go before a state has the next events behind it."""
        self._take_caught()
        clock, self._folder = self._clock, TRAIN
        self._moment = Moment(clock.step + steps_ahead, clock.epoch + epochs_ahead)
        self._step = clock.step

    def end_step(self) -> None:
        """Like `move`, but what was caught within the step counts as written at its end."""
        self._step = self._clock.step
        self.move()

    def use_folder(self, folder: str) -> None:
        self._take_caught()
        self._folder = folder

    def write(self, summary: Summary, step: int = UNKNOWN_STEP, folder: str | None = None) -> None:
        self._write(step, folder or self._folder, summary=summary)

    def scalars(
        self, pattern: str, logs: dict[str, Any], step: int = UNKNOWN_STEP, folder: str = TRAIN
    ) -> None:
        for name, logged in logs.items():
            value = _listening.to_numpy(logged)
            if value.size == 1 and value.dtype.kind not in "OSU":
                self.write(_encoding.encode(Series(pattern % name, "scalar"), value), step, folder)
            else:
                self._warn_once(
                    f"The logged {name!r} is not a number, so TensorBoard doesn't get it."
                )

    def flush(self) -> None:
        self._take_caught()
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        self._take_caught()
        self._stack.close()
        self.is_open = False
        while self._files:
            self._files.popitem()[1].close()

    def _write(self, step: int, folder: str, **content: Any) -> None:
        if not self.is_open:
            self._early.append((step, folder, content))
        elif self._is_chief:
            step = self._step if step == UNKNOWN_STEP else step
            self._file(folder).write_event(step, self._moment, **content)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _hear(self, series: Series, value: np.ndarray) -> None:
        self.write(_encoding.encode(series, value))

    def _hear_native(self) -> bool:
        import tensorflow as tf

        if self._is_muted or not _listening.is_in_audience(self._hear):
            return False
        if tf.executing_eagerly():  # A trace would hold on to the scratch file.
            self._has_caught = True
            return True
        if self._is_own_loop and not _keras.is_inferring_shapes():
            self._warn_once(
                "A `tf.summary` in a `tf.function` is not written, as no `fit` or `evaluate` runs "
                "that function. Return the value, and write it from the loop."
            )
        return False

    def _take_caught(self) -> None:
        catchers = [(self._folder, self._catcher)] if self._has_caught else []
        self._has_caught = False
        for folder, catcher in (*catchers, *self._lent.items()):
            for event in catcher.events():
                kind = event.WhichOneof("what")
                self._write(event.step, folder, **{kind: getattr(event, kind)})

    def _file(self, folder: str) -> EventFile:
        if folder not in self._files:
            first_step = self._first_steps.get(folder)
            self._files[folder] = EventFile(self._paths[folder], self._run, first_step)
        return self._files[folder]
