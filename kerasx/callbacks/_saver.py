"""The joint work of all the `ModelCheckpoint`s in one `fit`: one resume, and one state a save."""

import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

from kerasx import _keras
from kerasx._fit._file_gate import FileGate
from kerasx._fit._fit import Fit
from kerasx._fit._hooks import Hooks
from kerasx._model import _optimizers, _processes
from kerasx.callbacks._resumer import Resumer
from kerasx.callbacks._signals import HeldSignals
from kerasx.checkpoints._destination import Destination
from kerasx.checkpoints._run import Run
from kerasx.checkpoints._state._snapshot import Snapshot
from kerasx.checkpoints._state._stateful import Stateful
from kerasx.checkpoints._state._trail import Trail
from kerasx.checkpoints._storage import _store
from kerasx.data._cycle_feed import CycleFeed


class Saver(Hooks):
    def __init__(self, fit: Fit, is_trial: bool) -> None:
        self.destinations: list[Destination] = []
        self.tracked: list[Any] = []
        self.ignored: list[Any] = []
        self.forces_rate = False
        self._fit, self._is_trial = fit, is_trial
        self._run = Run(self.destinations, fit.model)
        self._signals = HeldSignals()
        self._signal = 0  # This is the signal that all the processes have agreed on.
        self._has_begun_step = self._has_saved = self._is_stopped = False

    @property
    def trail(self) -> Trail | None:
        return self._snapshot.trail

    def _prepare(self) -> None:
        fit, self._is_alone = self._fit, _processes.count() == 1
        self._is_timed = any(each.schedule.every_seconds for each in self.destinations)
        own: list[Any] = [each for each in fit.find(Hooks) if isinstance(each, Stateful)]
        own += [fit.source] if isinstance(fit.source, CycleFeed) else []
        # The rest of kerasx's callbacks have nothing to save, unless they are subclasses.
        ours = (each for each in fit.find(Hooks) if type(each).__module__.startswith("kerasx."))
        stateless = [each for each in ours if each not in own]
        self._snapshot = Snapshot(fit, [*self.tracked, *own], [*self.ignored, *stateless])
        self._resumer = Resumer(fit, self._run, self._snapshot, self.tracked, own)
        self._resumer.find_start(self._is_trial)
        if any(each.filepath.has_keras_files for each in self.destinations):
            fit.watch.gate = FileGate(
                self._run.is_writing_keras_files, self._run.finish_keras_files
            )
        self._snapshot.follow_data()

    def _restore(self) -> None:
        self._snapshot.begin()
        self._resumer.restore(self.forces_rate)
        self._run.storage.wait()
        _optimizers.separate_averages(self._fit.model)

    def _epoch_begun(self) -> None:
        self._resumer.enter_first_epoch()

    def _batch_begin(self) -> None:
        if not self._has_begun_step and self._fit.running:
            self._has_begun_step = True
            # Signals are held only from here on: before, there is nothing to save, and a replay may
            # take long.
            self._signals.install()

    def _after_batch(self) -> None:
        self._is_stopped = self._fit.is_stopping
        self._run.raise_failure()
        if self._is_timed or self._signals.received or not self._is_alone:
            self._agree([each.schedule.is_time_up() for each in self.destinations])
        is_wanted = self._signal or any(each.is_due for each in self.destinations)
        # After an epoch's last batch, or a stop, the save waits for the end of the epoch's batches.
        if is_wanted and not (self._is_stopped or self._fit.is_epoch_complete):
            self._save()
        self._run.start_keras_files()

    def _batches_end(self) -> None:
        if self.trail:
            self.trail.end_batches(self._is_stopped or self._fit.is_finished)

    def _pause(self) -> None:
        if self._has_begun_step:
            self._agree()
            self._save(everywhere=True)
        self._run.keep_keras_files()

    def _before_validation(self) -> None:
        if self.trail:
            self.trail.make_validation()

    def _after_epoch(self) -> None:
        fit = self._fit
        if fit.is_paused or fit.is_finished:
            return self._run.start_keras_files()
        self._agree()
        is_last = fit.is_stopping or fit.clock.epoch >= fit.epochs
        self._save(everywhere=is_last)
        self._snapshot.history.append(fit.clock.epoch - 1, fit.logs)

    def _after_training(self) -> None:
        _optimizers.separate_averages(self._fit.model)
        self._run.finish(self._signalled_at)
        self._signals.uninstall()
        self._agree()  # No process leaves `fit` before the last state is on the disk.
        self._obey_signal()
        self._resumer.note_return(self._has_saved)

    def _close(self) -> None:
        self._signals.uninstall()
        self._run.close(self._signalled_at() or time.monotonic())
        # The callbacks outlive the `fit`, and must not hold on to its data or its buffers.
        vars(self).clear()

    def _agree(self, are_times_up: Sequence[bool] = ()) -> None:
        """Agrees with the other processes on whether to stop, and on which saves are due.

        Signals and timers are each process's own, but all must save and stop at one step.
        """
        self._signal, *are_due = _processes.largest([self._signals.received or 0, *are_times_up])
        for destination, is_due in zip(self.destinations, are_due, strict=False):
            destination.is_due |= bool(is_due)

    def _signalled_at(self) -> float | None:
        return self._signals.received_at

    def _state_name(self) -> str:
        return _store.state_name(self._snapshot.header["phase"], self._fit.clock)

    def _ending(self) -> str | None:
        """How the `fit` ends, if it does with the state at hand. A paused run is meant to go on."""
        fit = self._fit
        # A stop by a budget only pauses the run, while any other callback's stop finishes it.
        has_reason = fit.watch.stopper and not getattr(fit.watch.stopper, "is_budget", False)
        if not fit.clock.batch and (fit.clock.epoch >= fit.epochs or has_reason):
            return "finished"
        return "paused" if self._signal or fit.is_stopping or fit.is_paused else None

    def _save(self, everywhere: bool = False) -> None:
        everywhere = everywhere or bool(self._signal)
        capture = functools.partial(self._snapshot.capture, self._ending())
        self._has_saved |= self._run.save(self._state_name(), capture, everywhere)
        self._run.start_keras_files()
        is_awaited = not all(each.background for each in self.destinations)
        self._run.storage.wait(self._signalled_at, for_all=is_awaited)
        self._obey_signal()

    def _obey_signal(self) -> None:
        if not self._signal:
            return
        fit, signals, number = self._fit, self._signals, self._signal
        # The time is unset if only another process got the signal.
        signals.received_at = signals.received_at or time.monotonic()
        self._run.wait()
        self._run.storage.wait(self._signalled_at)
        _processes.wait_for_all()
        _keras.print_message(f"Stopped at step {fit.clock.step}. Run again to go on.")
        fit.close()
        sys.stdout.flush()
        signals.deliver(number)
