"""What one `fit` or `evaluate` writes to a log folder."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from kerasx._fit._clock import Clock
from kerasx._messages import warn
from kerasx._model import _processes
from kerasx.summary import _encoding, _listening
from kerasx.summary._encoding import Series, Summary
from kerasx.summary._event_files import EventFile, Moment, cut_after
from kerasx.summary._native import UNKNOWN_STEP, Catcher

TRAIN, VALIDATION = "train", "validation"


class Log:
    """Listens to callbacks from the start, but touches the folder only once it is opened."""

    def __init__(self, log_dir: str, clock: Clock, audience: int) -> None:
        self.is_open = False
        self._log_dir, self._clock = log_dir, clock
        self._folder, self._moment, self._step = TRAIN, Moment(0, 0), 0
        self._files: dict[str, EventFile] = {}
        self._first_step: int | None = None
        self._early: list[Summary] = []
        self._not_scalars: set[str] = set()
        self._is_chief = _processes.is_chief()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(_listening.between_steps(self._hear, audience))
        self._has_caught = False

    def catch_native(self) -> None:
        """Takes callbacks' calls of `tf.summary` too, unless those have a writer already."""
        import tensorflow as tf

        if tf.summary.should_record_summaries():
            return
        self._catcher = Catcher()
        self._stack.enter_context(self._catcher.as_default(self._hear_native))

    def has_events(self, folder: str = TRAIN) -> bool:
        return any(Path(self._log_dir, folder).glob("events.out.tfevents.*"))

    def open(self, run: str, drops_later_events: bool) -> None:
        clock, self._run, self.is_open = self._clock, run, True
        if drops_later_events:
            self._first_step = clock.step + 1 if clock.step else 0
            for folder in filter(self.has_events, (TRAIN, VALIDATION) if self._is_chief else ()):
                cut_after(f"{self._log_dir}/{folder}", run, Moment(clock.step, clock.epoch))
                self._file(folder).flush()
        self._moment, self._step = Moment(clock.step + 1, clock.epoch), clock.step
        self._take_caught()
        # Within an epoch, the run has been through these hooks before.
        for summary in [] if clock.batch else self._early:
            self.write(summary)

    def move(self, *, steps_ahead: int = 0, epochs_ahead: int = 0) -> None:
        """Says how far the clock must still go before a state has the next events behind it."""
        self._take_caught()
        clock, self._folder = self._clock, TRAIN
        self._moment = Moment(clock.step + steps_ahead, clock.epoch + epochs_ahead)
        self._step = clock.step

    def use_folder(self, folder: str) -> None:
        self._take_caught()
        self._folder = folder

    def write(self, summary: Summary, step: int = UNKNOWN_STEP, folder: str | None = None) -> None:
        if not self.is_open:
            self._early.append(summary)
        elif self._is_chief:
            step = self._step if step == UNKNOWN_STEP else step
            self._file(folder or self._folder).write(summary, step, self._moment)

    def scalars(
        self, pattern: str, logs: dict[str, Any], step: int = UNKNOWN_STEP, folder: str = TRAIN
    ) -> None:
        for name, logged in logs.items():
            value = _listening.to_numpy(logged)
            if value.size == 1 and value.dtype.kind not in "OSU":
                self.write(_encoding.encode(Series(pattern % name, "scalar"), value), step, folder)
            elif name not in self._not_scalars:
                self._not_scalars.add(name)
                warn(f"The logged {name!r} is not a number, so TensorBoard doesn't get it.")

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

    def _hear(self, series: Series, value: np.ndarray) -> None:
        self.write(_encoding.encode(series, value))

    def _hear_native(self) -> bool:
        import tensorflow as tf

        # A trace would hold on to the scratch file.
        is_heard = tf.executing_eagerly() and _listening.is_in_audience(self._hear)
        self._has_caught |= is_heard
        return is_heard

    def _take_caught(self) -> None:
        if self._has_caught:
            self._has_caught = False
            for event in self._catcher.events():
                self.write(event.summary, event.step)

    def _file(self, folder: str) -> EventFile:
        if folder not in self._files:
            path = f"{self._log_dir}/{folder}"
            self._files[folder] = EventFile(path, self._run, self._first_step)
        return self._files[folder]
