"""Tells a logger which run a `fit` belongs to, and lays that run's phases end to end."""

import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from kerasx._fit._fit import Fit
from kerasx._resume import _settings
from kerasx._resume._destination import Destination
from kerasx._resume._saving import Destinations, Saver
from kerasx._state._history import History
from kerasx._state._own_code import checksum
from kerasx._state._phases import Description, Phase
from kerasx._storage import _codec
from kerasx._storage._errors import CheckpointError
from kerasx.callbacks._trackers.run import Identity
from kerasx.callbacks.model_checkpoint import TrialFolders
from kerasx.callbacks.stop_at import StopAt

Logs = dict[str, Any]

_MOST_OF_LAYERS = 400
# Without a `ModelCheckpoint`, a run is the fits of one model.
_unsaved: weakref.WeakKeyDictionary[keras.Model, tuple[str, list[Phase]]]
_unsaved = weakref.WeakKeyDictionary()
# Each `fit` of a trial has a store of its own, and all go to the tracker run of the first.
_trials: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()


class Counts(NamedTuple):
    epochs: int = 0
    steps: int = 0

    def shift_for(self, phase: Phase) -> "Counts":
        """Returns what to add to the numbers of a phase that follows so many epochs and steps."""
        first_epoch = phase.fit.initial_epoch if phase.fit else 0
        return Counts(max(self.epochs - first_epoch, 0), max(self.steps - phase.first_step, 0))


class Curve:
    """A run, as one of its fits finds it.

    Attributes:
        id: That of the run. It differs from the `identity`'s only in a trial's later fits.
        phase: This `fit`.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self.trial = fit, next(iter(fit.find(TrialFolders)), None)  # type: ignore[type-abstract]
        destinations = [each for found in fit.find(Destinations) for each in found]
        first: Destination | None = max(destinations, key=lambda n: n.is_trial, default=None)
        self._destination = first
        self._snapshot = next((each.snapshot for each in fit.find(Saver)), None)
        if first:
            self.phase, self._earlier = first.target.phase, first.target.journal.phases
            run = first.store.run_numbered(first.target.run)
            name = first.filepath.text + f" (run {run.number})" * (run.number > 1)
            self.id, family = run.id, first.store.index.id
        else:
            self.id, self._earlier = _unsaved.setdefault(fit.model, (uuid.uuid4().hex[:16], []))
            self.phase = Phase(_settings.describe_briefly(fit), first_step=fit.clock.step)
            name, family = fit.model.name, self.id
        self.identity = Identity(self.id, family, self.trial.trial_name if self.trial else name)
        if self.trial:
            self.identity = _trials.setdefault(self.trial, self.identity)

    @property
    def is_last_saved_phase(self) -> bool:
        plan = self._destination and self._destination.open().last_plan
        return not (plan and plan.has_later_phases)

    @property
    def may_go_on(self) -> bool:
        """Whether a stop within an epoch may be taken back by the next start."""
        return bool(self._destination) and self._stop_cause != "result"

    @property
    def is_paused(self) -> bool:
        """Whether the `fit` was stopped for now, by its budget of time or a signal."""
        stoppers = self._fit.find(StopAt)
        return any(each.reason == "seconds" for each in stoppers) or self._stop_cause == "signal"

    @property
    def _stop_cause(self) -> str | None:
        stop = self._snapshot and self._snapshot.stop()
        return stop.cause if stop else None

    def epochs_so_far(self, ends: list[Counts]) -> Iterator[tuple[int, Logs]]:
        """Yields the logs of this phase's epochs, after those of the phases that `ends` lacks.

        `ends` has the counts before each phase, and is filled up.
        """
        for phase in self._earlier[len(ends) - 1 :]:
            shift, history = ends[-1].shift_for(phase), self._history_of(phase)
            yield from ((n + shift.epochs, logs) for n, logs in history.by_epoch().items())
            last = max(history.epochs, default=-1) + shift.epochs
            steps = phase.clock.step + shift.steps
            ends.append(Counts(max(ends[-1].epochs, last + 1), max(ends[-1].steps, steps)))
        if self._snapshot:
            epochs = self._snapshot.history.by_epoch().items()
            yield from ((epoch + self.shift(ends).epochs, logs) for epoch, logs in epochs)

    def shift(self, ends: list[Counts]) -> Counts:
        return ends[len(self._earlier)].shift_for(self.phase)

    def parameters(self) -> dict[str, Any]:
        fit = self.phase.fit or Description()
        found = {**fit.settings, **fit.rates, **fit.rows, **fit.maybe_harmless, **fit.limits}
        is_in_series = fit.continues_series or (self._earlier and not self._destination)
        found |= {} if is_in_series else {"epochs": fit.epochs}
        layers = {name: found.pop(name) for name in fit.settings if "#" in name}
        layers = {n: each for n, each in layers.items() if not n.endswith(("autocast", " weights"))}
        found |= layers if len(layers) <= _MOST_OF_LAYERS else {"the layers": checksum(layers)}
        for each in (each for listed in self._fit.find(Destinations) for each in listed):
            if isinstance(metadata := each.record.metadata, dict):
                found |= metadata
            elif metadata is not None:
                found["metadata"] = metadata
        return found | (self.trial.hyperparameters if self.trial else {})

    def note_end(self, history: History) -> None:
        if not self._destination:
            self.phase.clock = dataclasses.replace(self._fit.clock)
            self.phase.history = _codec.encode(list(history.state_dict().values()), "history")
            self._earlier.append(self.phase)

    def _history_of(self, phase: Phase) -> History:
        if not self._destination:
            return History(*_codec.decode(phase.history))
        with contextlib.suppress(CheckpointError):
            return self._destination.store.history_of(phase)
        return History()
