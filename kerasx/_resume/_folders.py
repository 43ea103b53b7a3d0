"""Applies a plan to the folders. It is the first change on the disk, and comes after all checks."""

import dataclasses
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from kerasx import _keras
from kerasx._resume import _lines
from kerasx._resume._destination import Destination
from kerasx._resume._plan import Action, Plan
from kerasx._resume._start import Start
from kerasx._state import _workers
from kerasx._state._csv_rows import CSVRows
from kerasx._state._manifest import Manifest, records_in
from kerasx._state._phases import Description, Phase
from kerasx._storage import _commit, _format, _paths
from kerasx._storage._format import State
from kerasx._storage._store import INDEX, age_of, is_state
from kerasx.checkpoints import _foreign
from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._runs import REBUILT, RunStore, ends_to_keep, last_visible_phase


def read_records(destinations: Sequence[Destination], start: Start, state: State | None) -> None:
    """Gives each destination its record from `state`, or else its own newest record."""
    records = records_in(state, with_files=True) if state else {}
    records = {folder.resolve(): each for folder, each in records.items()}
    for each, plan, last in zip(destinations, start.plans, start.last_states, strict=True):
        store, own = each.store, plan.state if _is_same_phase(plan, start.plan) else None
        own_records = store.records([store.folder / own] if own else [])
        if record := records.get(store.folder.resolve()) or next(own_records, None):
            each.adopt(record)
        elif last and (record := next(store.records([store.folder / last]), None)):
            each.follow(record, last)


def claim(
    destinations: Sequence[Destination], start: Start, state: State | None, logs: list[CSVRows]
) -> bool:
    """Gives each destination its target. Returns whether that is a new run for any of them."""

    def by_chief() -> list[tuple[int, int]]:
        for each in destinations:
            each.store.claim(each.limits)
        for each, plan in zip(destinations, start.plans, strict=True):
            _enter(each, plan, start, logs)
            _begin_to_write(each, plan, start, state, logs, start.foreign_from(destinations[0]))
            if each.filepath.has_keras_files:
                _set_keras_files(each, start.plan, is_resumed=bool(state))
        destinations[0].store.storage.wait()
        return [(each.target.run, each.target.number) for each in destinations]

    plan = start.plan
    for each, numbers in zip(destinations, _workers.from_chief(by_chief), strict=True):
        each.target.run, each.target.number = numbers
        _workers.check_shared(each.store.folder / INDEX)
        folder = each.store.folder.resolve()
        if state or plan.action is not Action.PASS_OVER:
            last_visible_phase.pop(folder, None)
        if state and plan.has_later_phases and plan.action is not Action.GO_ON:
            is_later = plan.action is Action.PASS_OVER
            last_visible_phase[folder] = age_of(state.path).phase if is_later else numbers[1]
    return any(n.target.run != own.run for n, own in zip(destinations, start.plans, strict=True))


def _is_same_phase(plan: Plan, leading: Plan) -> bool:
    return bool(plan.phase and leading.phase and plan.phase.id == leading.phase.id)


def _enter(destination: Destination, plan: Plan, start: Start, logs: list[CSVRows]) -> None:
    fits, store, target = destination.open(), destination.store, destination.target
    if isinstance(store.folder, Path):
        _commit.clear_leftovers(store.folder)
    if not store.exists() and destination.resume != "overwrite":
        _keep_foreign_file(destination)
    destination.files.begin()
    own = plan.phase if _is_same_phase(plan, start.plan) else None
    reason = _lines.listed(plan.differences) or "the ModelCheckpoints have different runs"
    fits.enter(plan, None if own else reason)
    progress = {n: getattr(own or Phase(), n) for n in ("state", "best_state", "clock", "stop")}
    target.phase = dataclasses.replace(start.phase, **progress)
    target.journal, target.number = fits.journal, len(fits.journal.phases)
    target.run = store.current.number
    target.ends = ends_to_keep([*fits.journal.phases, start.phase])
    resumed = [own] if own and start.plan.state else []
    for log in logs:
        if fits.ahead:
            fits.logs.as_found.setdefault(log.path, log.found)
        fits.logs.drop_other_rows(log, store, fits.journal.phases + resumed)


def _begin_to_write(
    destination: Destination,
    plan: Plan,
    start: Start,
    state: State | None,
    logs: list[CSVRows],
    foreign: Checkpoint | None,
) -> None:
    store, target, leading, fit = destination.store, destination.target, start.plan, start.phase.fit
    # A kill may have come between the commits to two stores.
    due_as = destination.record.due_as if state and not leading.has_later_phases else None
    is_behind = bool(due_as and not is_state(store.folder / due_as))
    if leading.action in (Action.PASS, Action.PASS_OVER) and not is_behind:
        if store.current.rewound_to and not leading.has_later_phases:
            store.current.rewound_to = None
            store.write_index()
        elif store.index.token == REBUILT:
            store.write_index()
        return
    is_unfinished = destination.open().unfinished
    is_in_series = destination.open().has_saved and fit and fit.continues_series
    target.run = destination.open().begin_to_write(plan)
    if target.run != plan.run and plan is leading and plan.action is not Action.TRAIN:
        _keras.print_message(_lines.new_run(destination, target.number, plan))
    if plan is leading and plan.left_out and not plan.phase and fit and not is_unfinished:
        _keras.print_message(
            f"Training on from the run's own weights, as phase {target.number + 1}."
        )
    store.index.phase = target.number
    _give_run_an_id(store, target.run, fit)
    if not state:
        epoch = fit.initial_epoch if fit else 0
        store.index.csv_starts = {each.path: each.start_at(epoch) for each in logs if each.appends}
    if not (target.number or state):
        store.index.taken_over = _foreign.to_index(store, foreign)
    # A loop of short fits would spend much of its time on this write.
    if not is_in_series or store.index.csv_starts:
        store.write_index()
    if state and is_behind:
        _copy_state(state, destination)


def _give_run_an_id(store: RunStore, number: int, fit: Description | None) -> None:
    """A run that was killed before its first save gets the same again, unless it is edited."""
    run = store.run_numbered(number)
    if not (run.id and any(age_of(each).run == number for each in store.all_states())):
        settings = fit and [fit.settings, fit.rates, fit.rows, fit.maybe_harmless]
        text = json.dumps([store.index.id, number, settings], sort_keys=True)
        run.id = xxhash.xxh3_64_hexdigest(text.encode())


def _copy_state(state: State, destination: Destination) -> None:
    sharded, stored = state.content.get("sharded", {}), state.read_arrays()
    arrays = {key: np.asarray(stored[key]) for key in stored if key not in sharded}
    shards = _paths.fetch(state.file(_format.ARRAYS)).with_name(_format.SHARDED)
    records = {folder.resolve(): each for folder, each in records_in(state, True).items()}
    destination.commit(
        Manifest.of(state), records, arrays, (shards if sharded else None, sharded), {}
    )


def _keep_foreign_file(destination: Destination) -> None:
    """Copies a file that kerasx didn't write, and that its first save would replace."""
    for path in () if destination.filepath.fields else destination.filepath.matches():
        copy = destination.store.folder / f"{path.name}.before"
        with destination.store.storage.staging(copy) as staged:
            shutil.copyfile(_paths.fetch(path), staged)
            destination.store.storage.put(staged, copy)


def _set_keras_files(destination: Destination, plan: Plan, is_resumed: bool) -> None:
    """Makes the Keras files those of the record that this `fit` goes on from."""
    files, record = destination.files, destination.record
    if is_resumed:
        # A kill may have come before the last save's outdated files were deleted.
        before = destination.store.states()[-2:-1] if destination.max_to_keep else []
        told, number = files.set_to_state(record, before), destination.target.number
        if not plan.has_later_phases:
            own = {
                n: each for n, each in record.files.items() if age_of(each.state).phase == number
            }
            files.release([dataclasses.replace(record, files=own)])
    else:
        # Whatever the script has done to the files since its last `fit` stands, as in Keras.
        best = {name: record.files[name] for name in record.files.keys() & {record.best_file}}
        told = files.set_to(dataclasses.replace(record, files=best), [], [], spares_own=True)
    for line in told:
        _keras.print_message(line)
