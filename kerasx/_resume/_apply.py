"""Applies the plan of a start to the `fit`, once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import EarlyStopping, ReduceLROnPlateau

from kerasx import _keras
from kerasx._fit import _executions
from kerasx._fit._clock import Clock
from kerasx._fit._fit import Fit
from kerasx._fit._hooks import Hooks
from kerasx._fit._watching import StoppingCall
from kerasx._messages import warn
from kerasx._model import _generators, _optimizers, _processes
from kerasx._position._data_resumer import DataResumer
from kerasx._resume import _folders, _lines, _settings, _start, _takeover
from kerasx._resume._destination import Destination
from kerasx._resume._edited_flags import EditedFlags
from kerasx._resume._plan import STEPS, Action
from kerasx._resume._snapshot import TF_RANDOM, Snapshot
from kerasx._state import _model_state, _sharded, _workers
from kerasx._state._csv_rows import CSVRows
from kerasx._state._history import History, storable_list
from kerasx._state._manifest import Manifest, clock_in
from kerasx._state._phases import Description
from kerasx._storage import _codec
from kerasx._storage._disk import DISK
from kerasx._storage._errors import CheckpointError
from kerasx._storage._format import State
from kerasx._storage._writer import Writer
from kerasx.data._feed import Feed


class Resumer(Hooks):
    """Restores each thing at the moment after which Keras and its callbacks leave it alone."""

    def __init__(self, fit: Fit, destinations: Sequence[Destination], snapshot: Snapshot) -> None:
        """Makes every check that can end the `fit`, and only then claims the folders."""
        self._fit, self._destinations, self._snapshot = fit, destinations, snapshot
        self._has_returned = self._reenters = self._has_new_rates = False
        self._edited_flags: EditedFlags | None = None
        self._lifted: tuple[Any, dict[str, Any]] | None = None
        self._data = DataResumer(fit, snapshot.read_log, snapshot.ignored)
        self._logs = [n for n in snapshot.tracked.adapters.values() if isinstance(n, CSVRows)]
        self._of_model, self._description = _settings.describe(fit, snapshot.callbacks)
        self._start, self._state, self._saved, self._arrays = self._find_start()
        start, state = self._start, self._state
        self._plan, self._leader, snapshot.run = start.plan, destinations[start.leader], start.run
        _folders.read_records(destinations, start, state)
        self._not_taken_over: list[str] = []
        if foreign := start.foreign_from(destinations[0]):
            self._build_on_tensorflow(unless=fit.model.built)
            self._not_taken_over = _takeover.take_over(fit, foreign, destinations)
        snapshot.tracked.check()
        self.begins_a_run = _folders.claim(destinations, start, state, self._logs)

    def _find_start(self) -> tuple[_start.Start, State | None, Manifest | None, _codec.Arrays]:
        """Plans the start, and again if the model turns out not to fit the state."""
        model, destinations, misfits = self._fit.model, self._destinations, dict[str, str]()
        Writer.settle()
        for path in (each.filepath for each in destinations):
            _sharded.check(model, path.text, path.storage is DISK, path.has_keras_files)
        while True:
            start = _workers.from_chief(
                lambda: _start.find(destinations, model, self._description, misfits)
            )
            if not ((plan := start.plan).phase and plan.state):
                return start, None, None, {}
            state = State.open(destinations[start.leader].store.folder / plan.state)
            if is_passed_over := plan.action is Action.PASS_OVER:
                state.verify()
            saved, arrays = _workers.own_part(Manifest.of(state), state.read_arrays())
            try:
                _model_state.match(model, saved.model, arrays, training=not is_passed_over)
                return start, state, saved, arrays
            except CheckpointError as error:
                if start.tolerates == "all":
                    raise
                misfits[plan.phase.id] = " ".join(str(error).split()).rstrip(".")

    # After the callbacks have begun

    def _kerasx_restore(self) -> None:
        fit, saved, clock = self._fit, self._saved, self._fit.clock
        self._snapshot.begin(self._saved, list(self._of_model.rates.values()))
        for log in self._logs if _processes.is_chief() else ():
            is_restored = saved and self._snapshot.tracked.name_of(log.owner) in saved.tracked
            if self._start.foreign or (saved and not is_restored):
                log.keep_rows_before(saved.clock["epoch"] if saved else clock.epoch)
            elif log.appends:
                log.set_to_found()
        if self._plan.action is Action.PASS_OVER:
            self._pass_over()
        elif self._state and saved:
            self._resume(self._state, saved)
        elif foreign := self._start.foreign_from(self._destinations[0]):
            fit.start_at_epoch(clock.epoch)
            action = Action.PASS if clock.epoch >= fit.epochs else Action.GO_ON
            plan, missing = dataclasses.replace(self._plan, action=action), self._not_taken_over
            _keras.print_message(_lines.resuming(plan, 0, foreign.path, clock, missing))
        else:
            clock.step = self._start.phase.first_step
        _optimizers.separate_averages(fit.model)

    def _pass_over(self) -> None:
        fit, phase, saved = self._fit, self._start.phase, self._saved
        fit.is_finished = True
        if saved:
            _model_state.restore(fit.model, saved.model, self._arrays, training=False)
        if self._plan.is_earlier_fit and self._state and saved:
            steps = self._description.limits.get(STEPS, float("inf")) if self._description else 0
            pauses = (Clock(**each) for each in saved.restarts if each["step"] >= steps)
            end = min([fit.epochs, *(each.epoch + bool(each.batch) for each in pauses)])
            epochs, logs = History.of(self._state, self._arrays).between(fit.initial_epoch, end)
        else:
            epochs, logs, _ = _codec.decode(phase.history)
            rates = _optimizers.learning_rates(fit.model).values()
            for rate, value in zip(rates, phase.rates or (), strict=False):
                rate.assign(value)
            if phase.data and len(phase.data) == _processes.count():
                self._data.pass_over(_codec.decode(phase.data[_processes.rank()]))
        fit.clock.move_to(dataclasses.replace(phase.clock, batch=0))
        fit.model.history.epoch, fit.model.history.history = epochs, logs
        if _processes.is_chief() and not (fits := self._leader.open()).has_passed_over:
            fits.has_passed_over = True
            _keras.print_message(_lines.PASSING_OVER)

    def _resume(self, state: State, saved: Manifest) -> None:
        fit, snapshot, plan = self._fit, self._snapshot, self._plan
        fit.clock.move_to(clock_in(state))
        snapshot.history = History.of(state, self._arrays)
        fit.watch.logs = _codec.decode(saved.logs)
        began = self._start.phase.fit or Description()
        if (history := getattr(fit.model, "history", None)) is not None:
            history.epoch, history.history = snapshot.history.between(began.initial_epoch)
        for each in self._destinations:
            each.write_lost_best_file(fit.model)
            if self._has_other_scores:
                each.forget_best(fit.clock)
        self._has_new_rates = self._are_rates_edited(saved)
        snapshot.first_rates = snapshot.first_rates if self._has_new_rates else saved.first_rates
        if plan.differences:
            self._edited_flags = EditedFlags(fit, plan.differences)
        self._restore_model_and_callbacks(saved)
        if plan.action is Action.GO_ON and saved.stop and self._would_stop_again(saved):
            plan = self._plan = dataclasses.replace(plan, action=Action.PASS)
        fit.is_finished = plan.action is Action.PASS
        if not fit.is_finished:
            snapshot.restarts.append(saved.clock)
            if TF_RANDOM in saved.unsaved and keras.backend.backend() == "tensorflow":
                # The same seed would repeat the first epochs' random numbers.
                fit.on_close(_keras.shift_tf_seed(fit.clock.step))
        missing = snapshot.tracked.differences(saved.tracked, [n.name for n in plan.differences])
        names = [name for name, each in snapshot.tracked.items.items() if isinstance(each, Feed)]
        feeds = {snapshot.tracked.items[name]: name in saved.tracked for name in names}
        missing += self._data.restore(saved, self._arrays, feeds, goes_on=not fit.is_finished)
        if saved.model["backend"] != keras.backend.backend():
            missing.append("another backend's random numbers")
        missing += [f"{name} (it can't be saved)" for name in saved.unsaved]
        self._restore_generators(saved)
        self._reenters = bool(fit.clock.batch)
        fit.start_at_epoch(fit.clock.epoch, saved.awaits_validation)
        number = self._leader.target.number
        _keras.print_message(_lines.resuming(plan, number, state.path, fit.clock, missing))

    @property
    def _has_other_scores(self) -> bool:
        """Whether the saved best value can't be compared with those to come."""
        names = (each.name for each in self._plan.differences)
        is_edited = any(n.startswith(("loss", "the validation rows")) for n in names)
        return is_edited and self._start.tolerates == "all" and self._plan.action is Action.GO_ON

    def _are_rates_edited(self, saved: Manifest) -> bool:
        """Returns whether the script's rates replace the saved ones, after an edit of them."""
        plan, rates = self._plan, list(self._of_model.rates.values())
        if plan.action is not Action.GO_ON or not plan.phase:
            return False
        if plan.phase.fit:
            return any(each.name in self._of_model.rates for each in plan.differences)
        # A state without settings goes on after any edit, but its rates at least are known.
        is_edited = not np.array_equal(np.float32(rates), np.float32(saved.first_rates))  # type: ignore[arg-type]
        if is_edited and self._start.tolerates == "nothing":
            warn(
                f"The script's learning rate is {rates}, but the run began with "
                f"{saved.first_rates} and goes on with its own. `force_learning_rate=True` makes "
                "the script's win."
            )
        return is_edited and self._start.tolerates != "nothing"

    def _restore_model_and_callbacks(self, saved: Manifest, skip: tuple[type, ...] = ()) -> None:
        model, plan = self._fit.model, self._plan
        # Without saved settings, an edit looks the same as what a callback has frozen.
        warns = not ((plan.phase and plan.phase.fit) or self._fit.changes_frozen_set)
        _model_state.restore(model, saved.model, self._arrays, True, warns)
        self._snapshot.layer_numbers.load_state_dict(_codec.decode(saved.layer_numbers) or {})
        for name, rate in _optimizers.learning_rates(model).items() if self._has_new_rates else ():
            rate.assign(self._of_model.rates[name])
        skip += (EarlyStopping, ReduceLROnPlateau) * self._has_other_scores
        self._snapshot.tracked.restore(saved.tracked, self._arrays, skip)
        if self._edited_flags:
            self._edited_flags.put_back()
        if self._lifted:
            vars(self._lifted[0]).update(self._lifted[1])

    def _would_stop_again(self, saved: Manifest) -> bool:
        """Takes back the stop of a callback, unless that is to be asked and holds to it."""
        assert saved.stop
        stopper = self._snapshot.tracked.items.get(saved.stop["by"])
        if stopper is None or not saved.stop_call:
            return False
        call = StoppingCall(**_codec.decode(saved.stop_call))
        if not self._plan.asks_stopper:
            self._lifted = stopper, call.scalars
        elif not call.is_repeated_by(stopper, self._fit.model):
            self._lifted = stopper, {name: vars(stopper).get(name) for name in call.scalars}
        self._restore_model_and_callbacks(saved)
        return not self._lifted

    def _restore_generators(self, saved: Manifest) -> None:
        states = _codec.decode(saved.generators, self._arrays)
        _generators.restore({n: v for n, v in states.items() if n not in self._data.drawn})

    # Within the first epoch

    def _kerasx_epoch_begun(self) -> None:
        """Undoes what an epoch's second `on_epoch_begin` has done, and restores its metrics."""
        reenters, self._reenters, model = self._reenters, False, self._fit.model
        if reenters and self._saved and self._fit.clock.batch:
            self._restore_model_and_callbacks(self._saved, skip=(Feed,))
            self._data.reenter()
            has_metrics = _model_state.metrics_fit(model, self._arrays)
            self._build_on_tensorflow(unless=has_metrics and _keras.is_fully_built(model))
            _model_state.restore_metrics(model, self._arrays)
            self._restore_generators(self._saved)
        self._arrays = {}

    def _build_on_tensorflow(self, unless: bool) -> None:
        if not unless and self._fit.running and keras.backend.backend() == "tensorflow":
            _executions.build_on_tensorflow(self._fit.model, self._fit.running.training)

    # At the end

    def note_return(self) -> None:
        """Notes what a restart needs to pass over this `fit`, should its state be deleted."""
        self._has_returned, model = True, self._fit.model
        if self._fit.running and self._plan.action is not Action.PASS_OVER:
            briefs = _processes.gather(_codec.encode(self._data.in_brief(), "data"))
            for phase in (each.target.phase for each in self._destinations):
                if phase.state and phase.clock.step == self._fit.clock.step:
                    logs = {n: storable_list(v) for n, v in model.history.history.items()}
                    rows = {name: list(each) for name, each in self._snapshot.history.rows.items()}
                    phase.history = _codec.encode([model.history.epoch, logs, rows], "history")
                    phase.rates = list(_optimizers.rate_values(model).values())
                    phase.data = None if briefs[0] is None else briefs

    def leave(self) -> None:
        """Tells the script's next `fit` how this one has ended."""
        fit, plan = self._fit, self._plan
        phase = self._leader.target.phase
        has_budget = any(getattr(each, "is_budget", False) for each in fit.callbacks)
        cause = phase.stop.cause if phase.stop and phase.clock.epoch < fit.epochs else None
        is_paused = (cause == "signal" or (cause == "budget" and has_budget)) and not (
            plan.has_later_phases and fit.is_finished
        )
        unfinished = (
            "raised"
            if not self._has_returned
            else "paused"
            if is_paused or plan.is_earlier_fit
            else None
        )
        self._data.note_end(is_finished=not unfinished or plan.is_earlier_fit)
        if fit.running:
            _settings.note_end(
                fit, self._of_model, self._start.phase.id, phase.clock.step, not unfinished
            )
        for each in self._destinations if _processes.is_chief() else ():
            each.open().leave(
                each.target.phase, each.has_saved, unfinished if fit.running else None
            )
