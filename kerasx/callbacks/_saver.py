"""The joint work of all the `ModelCheckpoint`s in one `fit`: one resume, and one state a save."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from kerasx import _keras_compat as compat
from kerasx import _optimizers, _processes
from kerasx._fit import Fit, Hooks, Logs
from kerasx.callbacks._resumer import Resumer
from kerasx.callbacks._signals import HeldSignals
from kerasx.checkpoints._run import Run
from kerasx.checkpoints._series import Series
from kerasx.checkpoints._tracking import Stateful


class Saver(Hooks):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._series: list[Series] = []
        self._tracked: list[Any] = []
        self._live_steps: set[int | None] = set()
        self._signals = HeldSignals()
        self._signal = 0  # The one that all the processes know of.
        self._run: Run | None = None
        self._logs: Logs = {}  # Those of the last hook. Callbacks listed later may add to them.
        self._names_saved: set[str] | None = None  # Set between epochs.
        self._has_begun_epoch = self._has_begun_step = False

    def add(self, series: Series, tracked: Sequence[Any], live_step: int | None) -> None:
        self._series.append(series)
        self._tracked += tracked
        self._live_steps.add(live_step)

    @property
    def run(self) -> Run:
        assert self._run
        return self._run

    def _prepare(self) -> None:
        fit = self._fit
        own: list[Any] = [member for member in fit.members if isinstance(member, Stateful)]
        own += [fit.feed] if fit.feed else []
        self._run = Run(fit.model, self._series, [*self._tracked, *own])
        self._run.expects_other_frozen_set = fit.has_freeze_schedule
        self._resumer = Resumer(fit, self.run)
        self._resumer.restore_model(self._live_steps.pop() if len(self._live_steps) == 1 else None)

    def _train_begin(self) -> None:
        self._resumer.restore_callbacks()
        if (optimizer := self._fit.model.optimizer) is not None:
            _optimizers.separate_averages(self._fit.model)
            self._save_before_averaging(optimizer)

    def _epoch_begin(self, epoch: int) -> None:
        self._close_epoch()
        if not self._has_begun_epoch:
            self._has_begun_epoch = True
            self._resumer.enter_first_epoch(epoch)

    def _batch_begin(self) -> None:
        if not self._has_begun_step:
            self._has_begun_step = True
            self._resumer.enter_first_step()
            # Until now there was nothing to save, and perhaps a long replay.
            self._signals.install()

    def _batch_end(self, logs: Logs) -> None:
        self._logs = logs
        run = self.run
        run.arrays = {}
        run.raise_failure()
        self._agree([series.schedule.is_time_up() for series in self._series])
        is_wanted = self._signal or any(series.is_due for series in self._series)
        # After an epoch's last batch, the save waits for validation and the callbacks.
        if is_wanted and not self._fit.is_epoch_complete:
            self._save()

    def _pause(self) -> None:
        # A trial is scored on this part of an epoch too, so a restart must come here again.
        is_just_a_trial = self._fit.trial and len(self._series) == 1
        if self._has_begun_step and not is_just_a_trial:
            self._agree()
            self._save(everywhere=True)

    def _epoch_end(self, logs: Logs) -> None:
        fit = self._fit
        if fit.is_paused:
            return
        self._logs, self._names_saved, self._ended = logs, set(logs), dataclasses.replace(fit.clock)
        self._agree()
        self._save(everywhere=fit.model.stop_training or fit.clock.epoch >= fit.params["epochs"])

    def _train_end(self) -> None:
        self._save_last_epoch()
        self._close_epoch()
        if not self._has_begun_epoch:
            self._resumer.end_without_training()
        self.run.commit_keras_files()
        self.run.wait()
        self._signals.uninstall()
        self._agree()  # And no process leaves `fit` before the last state is on the disk.
        self._obey_signal()

    def _close(self) -> None:
        self._signals.uninstall()
        compat.start_at_epoch(self._fit.model, None)
        if self._run:
            self._resumer.release_feeds()
            self._run.close()
            self._run = None
            del self._resumer

    def _agree(self, are_times_up: Sequence[bool] = ()) -> None:
        """Signals and timers are each process's own, but all must save and stop at one step."""
        self._signal, *are_due = _processes.largest([self._signals.received or 0, *are_times_up])
        for series, is_due in zip(self._series, are_due, strict=False):
            series.is_due |= bool(is_due)

    def _save(self, everywhere: bool = False) -> None:
        self.run.save(self._logs, everywhere or bool(self._signal))
        self._obey_signal()

    def _save_last_epoch(self) -> None:
        """For a stop that a callback listed after the checkpoint has asked for."""
        if self._names_saved is not None and self._fit.model.stop_training:
            self.run.save(self._logs, everywhere=True)

    def _save_before_averaging(self, optimizer: Any) -> None:
        apply_averages = optimizer.finalize_variable_values

        def finalize(variables: Any) -> None:
            if self._fit.is_current:
                self._fit.guarded(self._save_last_epoch)
            apply_averages(variables)
            _optimizers.separate_averages(self._fit.model)

        self._fit.shadow(optimizer, "finalize_variable_values", finalize)

    def _close_epoch(self) -> None:
        """Enters an epoch in the history, now that every callback has added its logs."""
        if self._names_saved is None:
            return
        if self._names_saved != set(self._logs):
            self.run.amend_logs(self._ended, self._logs)
        self.run.history.append(self._ended.epoch - 1, self._logs)
        self._names_saved = None

    def _obey_signal(self) -> None:
        if not self._signal:
            return
        self.run.wait()
        _processes.wait_for_all()
        clock = self._fit.clock
        compat.print_message(f"Stopped at step {clock.step}. Run again to go on.")
        self._fit.close()
        sys.stdout.flush()
        self._signals.deliver(self._signal)
