"""Finds what a `fit` starts from, in all of its stores. It changes nothing."""

import dataclasses
import math
import uuid
from collections.abc import Sequence

import keras

from kerasx._fit._clock import Clock, clock_of
from kerasx._messages import warn
from kerasx._resume import _lines, _settings
from kerasx._resume._destination import Destination
from kerasx._resume._fits_so_far import FitsSoFar
from kerasx._resume._plan import BATCHES, STEPS, Action, Plan, Tolerance, Unfinished, plan
from kerasx._state._phases import Description, Phase
from kerasx._storage import _paths, _store
from kerasx._storage._errors import CheckpointError
from kerasx._storage._paths import AnyPath
from kerasx._storage._writer import Writer
from kerasx.checkpoints import _foreign
from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._runs import RunStore


@dataclasses.dataclass
class Start:
    """What the first process has found, and tells the others.

    Attributes:
        plans: One for each store. The `leader` is the store whose plan has come furthest.
        last_states: For each store, the last state of its phases before this one.
        phase: This `fit`, as its states will have it. `run` is the identifier that they share.
        foreign: The checkpoint to take over, with the way to it from the first store as its path.
    """

    plans: list[Plan]
    leader: int
    last_states: list[str | None]
    tolerates: str
    phase: Phase
    run: str
    foreign: Checkpoint | None

    @property
    def plan(self) -> Plan:
        return self.plans[self.leader]

    def foreign_from(self, first: Destination) -> Checkpoint | None:
        if not self.foreign:
            return None
        path = _paths.normal(first.store.folder / self.foreign.path)
        return dataclasses.replace(self.foreign, path=path)


def find(
    destinations: Sequence[Destination],
    model: keras.Model,
    fit: Description | None,
    misfits: dict[str, str],
) -> Start:
    """A script's own loop has no description. It can't be resumed, so it is always a new phase."""
    _check(destinations)
    all_fits = [each.open() for each in destinations]
    asked: Tolerance = "rates" if any(each.forces_rate for each in destinations) else "nothing"
    asked = "all" if destinations[0].resume == "always" else asked
    while True:
        found = [each.situation(asked, _unfinished(each, model, fit), misfits) for each in all_fits]
        plans = [
            plan(each, fit)
            if fit
            else Plan(Action.TRAIN, each.current.number, len(each.current.phases))
            for each in found
        ]
        leader = max(range(len(plans)), key=lambda index: _progress(plans[index]))
        if _has_sound_state(all_fits, plans, leading := plans[leader]):
            break
    if leading.action is Action.REFUSE:
        raise CheckpointError(_lines.refusal(destinations[leader], all_fits[leader], leading))
    before = list(map(FitsSoFar.phases_before, all_fits, plans))
    last_states = [next((n.state for n in reversed(each) if n.state), None) for each in before]
    if fit:
        fit.continues_series = _settings.last_phase_of(model) in [n[-1].id for n in before if n]
    if fit and leading.phase and leading.action is not Action.TRAIN:
        phase = _saved_phase(leading, fit, found[leader].tolerates, all_fits[leader].unfinished)
    else:
        # A new folder is a new run, whose steps count from 0.
        counts_on = any(before) or not fit or fit.initial_epoch or destinations[0].is_trial
        phase = Phase(fit, first_step=clock_of(model).step if counts_on else 0)
        phase.id = leading.phase.id if leading.phase else phase.id
    last = all_fits[leader].last_plan
    if last and leading.action is last.action is Action.PASS_OVER and not leading.is_earlier_fit:
        leading.state = None  # The model has its weights since the `fit` before.
    is_first = (
        fit and leading.action is Action.TRAIN and not any(before + [n.reason for n in all_fits])
    )
    newest = (n for each in all_fits for n in each.store.readable(each.store.states()[-1:]))
    run = next((each.content["run"] for each in newest), uuid.uuid4().hex)
    foreign = _to_take_over(destinations) if is_first else None
    return Start(plans, leader, last_states, found[leader].tolerates, phase, run, foreign)


def _saved_phase(plan: Plan, new: Description, tolerates: str, unfinished: str | None) -> Phase:
    """The phase keeps how it began, and takes from the script what the user has been told of."""
    assert plan.phase
    if plan.is_earlier_fit:
        return plan.phase
    old, goes_on = plan.phase.fit or new, plan.action is Action.GO_ON
    names = ["epochs", "limits"] * goes_on
    if plan.differences and (goes_on or tolerates == "all"):
        names += ["settings", "rates", "rows", "maybe_harmless", "numbers"]
    fit = dataclasses.replace(old, **{name: getattr(new, name) for name in names})
    passed = plan.phase.passed_limits if plan.phase.fit or unfinished else None
    if unfinished == "paused" and old.limits.get(STEPS, math.inf) < new.limits.get(STEPS, math.inf):
        passed = {**(passed or {}), STEPS: old.limits[STEPS]}
    phase = dataclasses.replace(plan.phase, fit=fit, passed_limits=passed)
    return dataclasses.replace(phase, history=None, data=None) if goes_on else phase


def _unfinished(fits: FitsSoFar, model: keras.Model, fit: Description | None) -> Unfinished:
    if not (fits.unfinished and fit):
        return None
    phase, last = fits.ahead[0], _settings.last_fits.get(model)
    began = phase.fit or fit
    has_batches = began.chance.get(BATCHES) == fit.chance.get(BATCHES)
    if last and last.phase == phase.id:
        is_same = last.left.weights == fit.weights and (has_batches or last.is_source_again)
    else:
        # Another model may well be the next of an ensemble or a sweep.
        is_same = began.weights == fit.weights and has_batches
    return "as it was" if is_same else "changed"


def _progress(plan: Plan) -> tuple[int, ...]:
    order = [Action.TRAIN, Action.NEW_RUN, Action.REFUSE, Action.PASS_OVER]
    clock = plan.phase.clock if plan.phase else Clock()
    return order.index(plan.action) if plan.action in order else len(order), clock.step, clock.epoch


def _to_take_over(destinations: Sequence[Destination]) -> Checkpoint | None:
    files = [file for each in destinations for file in _foreign_checkpoints(each)]
    _warn_of_what_is_passed_over(destinations)
    if not (found := _foreign.newest_whole(sorted(files, key=lambda each: each.epoch))):
        return None
    return dataclasses.replace(
        found, path=_paths.relative(found.path, destinations[0].store.folder)
    )


def _has_sound_state(all_fits: list[FitsSoFar], plans: list[Plan], leading: Plan) -> bool:
    """Tests the checksums. It notes the states that fail, for the next plan to do without."""
    if not (leading.phase and leading.action in (Action.GO_ON, Action.PASS)):
        return True
    paths: dict[AnyPath, FitsSoFar] = {}
    for fits, each in zip(all_fits, plans, strict=True):
        if each.phase and each.state and each.phase.id == leading.phase.id:
            paths |= dict.fromkeys(fits.states_of(each.phase, each.run), fits)
    are_excluded = (path.name not in fits.damaged for path, fits in paths.items())
    if any(each.damaged for each in all_fits) and all(are_excluded):
        return True  # The first round has tested it.
    newest_first = sorted(paths, key=lambda each: _store.age_of(each)[1:3], reverse=True)
    try:
        damaged = newest_first[: newest_first.index(next(_store.sound_states(newest_first)).path)]
    except CheckpointError as error:
        if not leading.has_later_phases:
            raise
        warn(f"A phase is trained again, as no state of it is left. {error}")
        damaged = newest_first
    for path in damaged:
        paths[path].damaged.add(path.name)
    return not damaged


def likely_epoch(filepath: Filepath) -> int:
    """Returns the epoch at which a start will go on, barring phases, edits and damage."""
    Writer.settle()
    _paths.await_uploads(filepath.store_folder)
    if newest := RunStore(filepath.store_folder).newest():
        return 0 if _store.age_of(newest).phase else _store.age_of(newest).epoch
    return max((each.epoch for each in _foreign.at(filepath)), default=0)


def _check(destinations: Sequence[Destination]) -> None:
    paths = [each.filepath.text for each in destinations]
    if len({each.store.folder.resolve() for each in destinations}) < len(destinations):
        raise ValueError(f"Each ModelCheckpoint needs a `filepath` of its own. Received: {paths}")
    if len(set(choices := [each.resume for each in destinations])) > 1:
        raise ValueError(
            f"The ModelCheckpoints of one `fit` must have the same `resume`. Received: {choices}"
        )
    for each in destinations:
        if not (folder := each.store.folder).is_dir() and folder.is_file():
            raise ValueError(
                "A `filepath` that doesn't end in `.keras`, `.weights.h5` or `.h5` is a folder, "
                f"but {folder} is a file."
            )
        if not each.resume and (each.store.states() or _foreign_checkpoints(each)):
            raise CheckpointError(
                f"{each.filepath.text!r} already holds a run, and `resume` is False. Use "
                'another folder, `resume=True` to go on, or `resume="overwrite"`.'
            )


def _foreign_checkpoints(destination: Destination) -> list[Checkpoint]:
    if (store := destination.store).exists():
        return _foreign.taken_over(store)
    return _foreign.at(destination.filepath, destination.schedule.every_n_batches is not None)


def _warn_of_what_is_passed_over(destinations: Sequence[Destination]) -> None:
    own = {destination.store.folder for destination in destinations}
    for filepath in (each.filepath for each in destinations if not each.store.exists()):
        if "epoch" not in filepath.fields and (paths := sorted(filepath.matches())):
            warn(
                f"{paths[0]} has no state beside it and no epoch in its name, so the run doesn't "
                f"go on from it, and may replace it; a copy is kept in {filepath.store_folder}. "
                "`initial_value_threshold` gives a value to beat."
            )
        stem = filepath.store_folder.name.partition("epoch")[0] + "epoch"
        for other in filepath.root.glob("*.state") if filepath.has_keras_files else ():
            if other not in own and other.name.startswith(stem):
                warn(f"The run in {other} has another `filepath`, so this one starts afresh.")
