"""Takes a `fit` to where its run left off."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit import _executions
from kerasx._fit._fit import Fit
from kerasx._fit._watching import Stop
from kerasx._messages import warn
from kerasx._model import _generators, _optimizers
from kerasx.callbacks import _resume_line
from kerasx.callbacks._data_resumer import DataResumer
from kerasx.callbacks.freeze_schedule import FreezeSchedule
from kerasx.callbacks.stop_at import StopAt
from kerasx.checkpoints import _origin, _phases, _start
from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._foreign._takeover import Takeover
from kerasx.checkpoints._phases import Visit
from kerasx.checkpoints._run import Run
from kerasx.checkpoints._start import Start
from kerasx.checkpoints._state import _data_kinds, _model_state, _sharded, _workers
from kerasx.checkpoints._state._history import History
from kerasx.checkpoints._state._snapshot import Snapshot
from kerasx.checkpoints._storage import _codec
from kerasx.checkpoints._storage._format import State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._writer import Writer
from kerasx.data._feed import Feed


class Resumer:
    """Restores each thing at the moment after which Keras and its callbacks leave it alone."""

    def __init__(
        self, fit: Fit, run: Run, snapshot: Snapshot, tracked: Sequence[Any], own: Sequence[Any]
    ) -> None:
        """`tracked` is what the script has listed, and `own` what kerasx always adds to that."""
        self._fit, self._run, self._snapshot = fit, run, snapshot
        self._model, self._clock = fit.model, fit.clock
        self._listed, self._has_track = [*tracked, *own], bool(tracked)
        self._state: State | None = None
        self._saved: dict[str, Any] = {}
        self._leg = _phases.Leg()
        self._lifted: tuple[Any, dict[str, Any]] | None = None
        self._is_live = self._reenters = False

    # Before the callbacks begin

    def find_start(self, is_trial: bool) -> None:
        """Makes every check that can end the `fit`, and only then claims the folders."""
        self._is_trial, destinations = is_trial, self._run.destinations
        self._visit = visit = self._describe_fit()
        Writer.settle()
        self._run.check_storage()
        _sharded.check(self._model, [each.filepath for each in destinations])
        for each in destinations:
            each.store.hide_phases_after(None)
        self._start = start = Start.from_fields(_workers.from_chief(self._find), self._root)
        visit.phase, visit.next_leg = start.phase, start.next_leg
        visits = _phases.visits_to(start.run, [] if is_trial else [n.store for n in destinations])
        self._last = visits[-1] if visits else None
        if start.state:
            self._open(State.open(start.state))
        self._run.read_records(start, self._state)
        self._takeover = self._take_over(start.foreign) if start.foreign else None
        self._snapshot.tracked.check()
        self._run.claim_folders(start, self._state, self._is_live)
        visits[:] = [*(each for each in visits if each.phase < visit.phase), visit]
        self._snapshot.header = {
            "run": start.run,
            "phase": start.phase,
            "signature": [*visit.signature],
        }

    def _describe_fit(self) -> Visit:
        fit = self._fit
        data = _data_kinds.identity(fit.running) if fit.running else 0
        limits: list[Any] = [type(each).__name__ for each in fit.callbacks]
        limits += [(each.steps, each.seconds) for each in fit.find(StopAt)]
        return Visit.of(self._model, fit.source, data, fit.epochs, limits)

    def _find(self) -> dict[str, Any]:
        self._run.lock_existing()
        visit = None if self._is_trial else self._visit
        return _start.find(self._run.destinations, visit, not self._fit.running).fields(self._root)

    @property
    def _root(self) -> AnyPath:
        return self._run.destinations[0].filepath.root

    def _open(self, state: State) -> None:
        self._state, visit, last = state, self._visit, self._last
        self._saved, self._arrays = _workers.own_part(state.content, state.read_arrays())
        self._legs = self._decoded("legs") or []
        self._leg = leg = _phases.leg_of(
            visit, [each["epochs"] for each in self._legs], state.clock
        )
        visit.is_behind = leg.is_passed and "phase" not in state.content
        if leg.is_new and last and visit.has_model_of(last):
            self._is_live = last.end_step == state.clock.step == self._clock.step
        if not self._is_live:
            _model_state.match(self._model, self._saved["model"], self._arrays, training=True)

    def _take_over(self, source: Checkpoint) -> Takeover:
        if self._fit.running and not self._model.built:
            self._build_on_tensorflow()
        takeover = Takeover(self._model, source, self._fit.steps)
        takeover.recover_best(self._run.destinations)
        return takeover

    # After the callbacks have begun

    def restore(self, forces_rate: bool) -> None:
        fit, start = self._fit, self._start
        epoch = self._clock.epoch if self._takeover else self._initial_epoch
        epoch = self._state.clock.epoch if self._state else epoch
        names = self._saved["tracked"] if self._state else None
        _origin.write(self._run.destinations, start, self._snapshot.tracked, names, epoch)
        fit.is_finished = start.has_later_phases
        if self._state:
            self._resume(self._state, forces_rate)
        elif self._takeover:
            fit.start_at_epoch(self._clock.epoch)
            _resume_line.announce(start, self._clock, self._takeover.missing)
            self._warn_if_nothing_is_trained(is_stopped=False)
        elif start.has_later_phases:
            _keras.print_message(f"Passing phase {start.phase + 1}, which has left no state.")
        elif fit.running and not (start.phase or self._is_trial or self._initial_epoch):
            self._clock.step = 0  # The clock's step is reset because a new folder is a new run.

    def _resume(self, state: State, forces_rate: bool) -> None:
        fit, snapshot, saved = self._fit, self._snapshot, self._saved
        is_fresh = not (self._last and self._visit.goes_on_from(self._last))
        self._rates = [(each, each.numpy()) for each in _optimizers.learning_rates(self._model)]
        self._is_edited = is_fresh and snapshot.first_rates != saved["first_rates"]
        self._is_forced = (
            self._is_edited and forces_rate and not (fit.is_finished or self._leg.is_passed)
        )
        self._clock.move_to(state.clock)
        self._restore_history(state)
        # A later `fit` starts its callbacks and its data anew, as it does in Keras.
        self._items = list(snapshot.tracked.items.values())
        if self._leg.is_new:
            feeds = [each for each in self._items if isinstance(each, Feed) and state.clock.batch]
            self._items = [*self._listed, *feeds]
        if not self._is_live:
            self._run.write_lost_best_files()
        self._restore_model_and_callbacks()
        self._compare_rates()
        fit.is_finished |= self._leg.is_passed
        is_stopped = not fit.is_finished and self._ask_stopper()
        fit.is_finished |= is_stopped
        if self._leg.is_passed or (self._leg.is_new and self._initial_epoch):
            self._clock.batch = 0
        goes_on = not fit.is_finished and self._first_epoch < fit.epochs
        snapshot.restarts = list(saved.get("restarts", ()))
        if goes_on and not self._is_live:
            snapshot.restarts.append(dataclasses.asdict(state.clock))
        missing = [] if self._leg.is_new else snapshot.tracked.differences(saved["tracked"])
        missing += self._restore_data(goes_on)
        if saved["model"]["backend"] != keras.backend.backend():
            missing.append("another backend's random numbers")
        snapshot.name_unsaved(unsaved := saved.get("unsaved", []), is_told=True)
        missing += [] if self._leg.is_new else [f"{name} (it can't be saved)" for name in unsaved]
        self._restore_generators()
        self._reenters = bool(self._clock.batch)
        fit.start_at_epoch(self._first_epoch)
        _resume_line.announce(self._start, self._clock, missing, self._is_live)
        self._warn_if_nothing_is_trained(is_stopped)

    def _restore_history(self, state: State) -> None:
        self._snapshot.history = saved = History.of(state, self._arrays)
        self._fit.watch.logs = state.describe().logs
        if (history := getattr(self._model, "history", None)) is not None:
            is_ended = self._leg.is_passed and self._leg.is_met
            ended = self._legs[self._leg.number]["history"] if is_ended else saved.lengths()
            history.epoch, history.history = saved.up_to(ended)

    def _restore_model_and_callbacks(self, skip: type | tuple[()] = ()) -> None:
        if not self._is_live:
            is_expected = bool(self._fit.find(FreezeSchedule)) or self._visit.is_behind
            _model_state.restore(
                self._model, self._saved["model"], self._arrays, True, not is_expected
            )
        for rate, value in self._rates if self._is_live or self._is_forced else ():
            rate.assign(value)
        items = [each for each in self._items if not isinstance(each, skip)]
        self._snapshot.tracked.restore(self._saved["tracked"], self._arrays, items)
        if self._lifted:
            vars(self._lifted[0]).update(self._lifted[1])

    def _compare_rates(self) -> None:
        """Tells whoever edits the rate in the script that the edit has no effect."""
        script, first = self._snapshot.first_rates, self._saved["first_rates"]
        if self._is_forced:
            return
        self._snapshot.first_rates = first
        now = [float(rate.numpy()) for rate in _optimizers.learning_rates(self._model)]
        if self._is_edited and script != now and not self._start.has_later_phases:
            what = "and weight decay are" if _optimizers.decay_rates(self._model) else "is"
            warn(
                f"The script's learning rate {what} {script}, but the run began with {first} "
                f"and goes on with its own, now {now}. `force_learning_rate=True` makes the "
                "script's win."
            )

    def _ask_stopper(self) -> bool:
        """Whether the callback that ended the run would end it again."""
        tracked, stop = self._snapshot.tracked, self._decoded("stop")
        if "stop" not in self._saved:  # Formats 1 and 2 know only of `EarlyStopping`.
            stoppers = (n for n in self._items if isinstance(n, keras.callbacks.EarlyStopping))
            return any(each.stopped_epoch > 0 for each in stoppers)
        stopper = stop and tracked.items.get(stop["by"])
        if not any(each is stopper for each in self._items):
            return False
        call = Stop(**stop["call"])
        is_stopped = call.is_repeated_by(stopper, self._model)
        lifted = {name: vars(stopper).get(name) for name in call.scalars if not is_stopped}
        self._lifted = stopper, lifted
        self._restore_model_and_callbacks()
        return is_stopped

    def _restore_data(self, goes_on: bool) -> list[str]:
        snapshot, legs, leg, saved = self._snapshot, self._legs, self._leg, self._decoded("data")
        is_used = self._last and self._visit.has_source_of(self._last) and not self._is_in_order()
        self._data = data = DataResumer(self._fit, snapshot, self._saved, bool(is_used))
        ended = {"epochs": self._saved.get("epochs") or 0, "data": data.in_brief(saved)}
        ended["history"] = snapshot.history.lengths()
        snapshot.legs = [*legs, ended] if leg.is_new else legs
        if leg.is_passed:
            if leg.is_met:
                data.restore(legs[leg.number]["data"], goes_on)
            return ["the weights that this `fit` ended with (they are a later one's)"]
        missing = [] if leg.is_new and not self._clock.batch else data.restore(saved, goes_on)
        return missing + (data.restore_feeds(self._items) if goes_on else [])

    def _is_in_order(self) -> bool:
        """Whether the last `fit` has left the data where this `fit` found it originally."""
        assert self._last
        is_later = self._visit.phase > self._last.phase or self._visit.goes_on_from(self._last)
        return self._last.has_returned and is_later and not self._leg.is_new

    def _restore_generators(self) -> None:
        if not self._is_live or self._has_track or self._clock.batch:
            saved = self._decoded("generators")
            _generators.restore({n: v for n, v in saved.items() if n not in self._data.drawn})

    def _warn_if_nothing_is_trained(self, is_stopped: bool) -> None:
        start, clock, epochs = self._start, self._clock, self._fit.epochs
        # A restarted script or trial passes through its finished fits, which needs no warning.
        is_last = not (self._is_trial or start.is_followed or start.has_later_phases)
        is_raised = epochs > (self._saved.get("epochs") or epochs) and not self._leg.is_passed
        if start.has_later_phases and is_raised:
            _resume_line.warn_that_phase_is_over(start, clock, epochs)
        elif is_last and is_stopped:
            _resume_line.warn_that_run_has_stopped(clock)
        elif is_last and self._first_epoch >= epochs:
            _resume_line.warn_that_run_is_complete(clock, epochs)

    # Within the first epoch

    def enter_first_epoch(self) -> None:
        """Undoes what an epoch's second `on_epoch_begin` has done, and restores its metrics."""
        reenters, self._reenters = self._reenters, False
        if reenters and self._clock.batch:
            self._restore_model_and_callbacks(skip=Feed)
            self._data.reenter()
            is_built = _keras.is_fully_built(self._model)
            if not (is_built and _model_state.metrics_fit(self._model, self._arrays)):
                self._build_on_tensorflow()
            _model_state.restore_metrics(self._model, self._arrays)
            self._restore_generators()
        self._arrays = {}

    def note_return(self, has_saved: bool) -> None:
        visit, fit = self._visit, self._fit
        visit.has_returned, visit.was_cut_short = True, self._clock.epoch < fit.epochs
        visit.end_step = None if self._leg.is_passed else self._clock.step
        visit.next_leg += has_saved or self._leg.is_met

    @property
    def _initial_epoch(self) -> int:
        return self._fit.running.arguments["initial_epoch"] if self._fit.running else 0

    @property
    def _first_epoch(self) -> int:
        return (self._leg.is_new and self._initial_epoch) or self._clock.epoch

    def _decoded(self, key: str) -> Any:
        return _codec.decode(self._saved.get(key), self._arrays)

    def _build_on_tensorflow(self) -> None:
        if self._fit.running and keras.backend.backend() == "tensorflow":
            _executions.build_on_tensorflow(self._model, self._fit.running.training)
