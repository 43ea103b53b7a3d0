"""The joint work of all the `ModelCheckpoint`s in one `fit`. It alone says when a state is due."""

import contextlib
import math
import time

from kerasx import _keras
from kerasx._fit._fit import Fit
from kerasx._fit._hooks import Hooks
from kerasx._model import _optimizers, _processes
from kerasx._resume._apply import Resumer
from kerasx._resume._destination import Destination
from kerasx._resume._signals import HeldSignals
from kerasx._resume._snapshot import Snapshot
from kerasx._resume._validation import BeforeValidation, can_be_undone
from kerasx._resume._writing import StateWriter
from kerasx._storage._errors import CheckpointError

# After a signal, a validation gets so many seconds to end before it is given up.
_VALIDATION_GRACE = 1.0


class Destinations(Hooks, list[Destination]):
    """Gathers the destinations, and starts the joint work once all the callbacks are prepared."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def _kerasx_prepare(self) -> None:
        fit = self._fit
        if any(each.store.storage is not self[0].store.storage for each in self):
            raise CheckpointError(
                "The ModelCheckpoints of one `fit` resume together, so all must be local, or all "
                "be in one bucket with the same `storage_options`. Received: "
                f"{[each.filepath.text for each in self]}"
            )
        writer = StateWriter(self, fit.model)
        with contextlib.ExitStack() as on_error:
            on_error.callback(lambda: writer.close(time.monotonic()))
            snapshot = Snapshot(
                fit,
                [n for each in self for n in each.track],
                [n for each in self for n in each.ignore],
            )
            resumer = Resumer(fit, self, snapshot)
            on_error.pop_all()
        fit.join(resumer, Saver(fit, self, snapshot, writer, resumer), after=self)


class Saver(Hooks):
    def __init__(
        self,
        fit: Fit,
        destinations: list[Destination],
        snapshot: Snapshot,
        writer: StateWriter,
        resumer: Resumer,
    ) -> None:
        self.read_log = snapshot.read_log
        self._fit, self._destinations, self.snapshot = fit, destinations, snapshot
        self._writer, self._resumer, self._signals = writer, resumer, HeldSignals()
        self._signal = 0  # This is the signal that all the processes have agreed on.
        self._has_begun_step = self._is_stopped = False
        self._before_validation: BeforeValidation | None = None
        self._validation_began, self._is_validation_short = 0.0, False
        self._must_agree = _processes.count() > 1 or any(
            n.schedule.every_seconds for n in destinations
        )
        if any(each.filepath.has_keras_files for each in destinations):
            fit.watch.await_files = writer.finish_keras_files

    def _due(self, is_ending: bool) -> list[Destination]:
        """Returns the destinations that get a state now, at the end of a batch or of an epoch.

        Each gets one when the `fit` ends or is signalled. Otherwise it takes a new Keras file or a
        new best, or the turn of its batch, its epoch or its timer.
        """
        clock, destinations = self._fit.clock, self._destinations
        are_times_up = self._agree(*(each.schedule.is_time_up() for each in destinations))
        due = [
            each
            for each, is_time_up in zip(destinations, are_times_up, strict=True)
            if each.has_news
            or each.schedule.is_save_batch
            or (not clock.batch and each.schedule.is_save_epoch(clock.epoch))
            or is_time_up
        ]
        # A new run takes the place of the old one in all the stores at once.
        is_first = (
            bool(due)
            and not any(each.last_saved for each in destinations)
            and self._resumer.begins_a_run
        )
        due = destinations if is_ending or self._signal or is_first else due
        return [each for each in due if each.last_saved != (clock.epoch, clock.step)]

    def _may_be_due_within_epoch(self) -> bool:
        """Spares most batches the work of `_due`, which would slow a small model."""
        for each in self._destinations:
            if each.has_news or each.schedule.is_save_batch:
                return True
        return self._must_agree or bool(self._signals.received)

    def _kerasx_batch_begin(self) -> None:
        if not self._has_begun_step and self._fit.running:
            self._has_begun_step = True
            # Signals are held only from here on: before, there is nothing to save, and a replay may
            # take long.
            self._signals.install()

    def _kerasx_after_batch(self) -> None:
        self._is_stopped = self._fit.is_stopping
        self._writer.raise_failure()
        if not self._may_be_due_within_epoch():
            return
        # After an epoch's last batch, or a stop, the save waits for the end of the epoch's batches.
        if not (self._is_stopped or self._fit.is_epoch_complete):
            self._save_if_due(is_ending=False)
        self._writer.start_keras_files()

    def _kerasx_batches_end(self) -> None:
        if self.read_log:
            self.read_log.end_batches(self._is_stopped or self._fit.is_finished)

    def _kerasx_pause(self) -> None:
        if self._has_begun_step:
            self._save_if_due(is_ending=True)
        self._writer.keep_keras_files()

    def _kerasx_before_validation(self) -> None:
        self._kerasx_batch_begin()  # A resumed epoch may have had no batch left.
        if not self._is_validation_short and can_be_undone(self._fit):
            self._before_validation = BeforeValidation(self._fit, self.snapshot)
        self._validation_began = time.monotonic()
        if self.read_log:
            self.read_log.make_validation()

    def _kerasx_validation_batch_begin(self) -> None:
        if not self._before_validation:
            return
        waited = time.monotonic() - (self._signals.received_at or math.inf)
        if self._agree(waited > _VALIDATION_GRACE) == [True]:
            self._before_validation.undo()
            self._save_if_due(is_ending=True)

    def _kerasx_after_epoch(self) -> None:
        fit = self._fit
        if self._before_validation:
            # Each process has its own clock, and all must decide alike.
            is_short = time.monotonic() - self._validation_began < _VALIDATION_GRACE
            self._is_validation_short = is_short and _processes.count() == 1
            self._before_validation = None
        if not (fit.is_paused or fit.is_finished):
            self._save_if_due(is_ending=fit.is_stopping or fit.clock.epoch >= fit.epochs)
            self.snapshot.history.append(fit.clock.epoch - 1, fit.logs)
        self._writer.start_keras_files()

    def _kerasx_after_training(self) -> None:
        _optimizers.separate_averages(self._fit.model)
        self._writer.finish(self._signalled_at)
        if not self._signals.received:
            self._signals.uninstall()
        # No process leaves `fit` before the last state is on the disk.
        self._agree()
        self._resumer.note_return()
        self._obey_signal()

    def _kerasx_close(self) -> None:
        self._signals.uninstall()
        self.snapshot.script_signals.uninstall()
        self._writer.close(self._signalled_at() or time.monotonic(), self._resumer.leave)
        # The callbacks outlive the `fit`, and must not hold on to its data or its buffers.
        vars(self._resumer).clear()
        vars(self).clear()

    def save_now(self) -> None:
        self._save_if_due(is_ending=True)

    def note_divergence(self) -> None:
        self._writer.wait()
        for each in self._destinations:
            each.note_divergence(self._fit.clock)

    @property
    def filepath(self) -> str:
        return self._destinations[0].filepath.text

    def _agree(self, *flags: bool) -> list[int]:
        """Signals and timers are each process's own, but all must save and stop at one step."""
        numbers = [self._signals.received or 0, *flags]
        self._signal, *agreed = _processes.largest(numbers) if self._must_agree else numbers
        return agreed

    def _signalled_at(self) -> float | None:
        return self._signals.received_at

    def _save_if_due(self, is_ending: bool) -> None:
        if due := self._due(is_ending):
            self._writer.save(
                due,
                self._fit.clock,
                lambda arrays: self.snapshot.capture(bool(self._signal), arrays),
            )
            is_awaited = not all(each.background for each in self._destinations)
            self._writer.storage.wait(self._signalled_at, for_all=is_awaited)
            # The others would else wait for a slow bucket within a step, which times out.
            _processes.wait_for_all()
        self._obey_signal()

    def _obey_signal(self) -> None:
        if not self._signal:
            return
        fit, signals, number = self._fit, self._signals, self._signal
        # The time is unset if only another process got the signal.
        signals.received_at = signals.received_at or time.monotonic()
        self._writer.wait()
        self._writer.storage.wait(self._signalled_at)
        _processes.wait_for_all()
        _keras.print_message(f"Stopped at step {fit.clock.step}. Run again to go on.")
        signals.deliver(number, fit.close)
