"""A run as it lies in its folders, read without Keras and without any change."""

import collections
import contextlib
import dataclasses
import functools
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kerasx._fit._clock import Clock
from kerasx._state._history import History
from kerasx._state._manifest import Manifest, clock_in, records_in
from kerasx._state._phases import Phase
from kerasx._storage import _codec, _lock, _paths, _store
from kerasx._storage._errors import ChangedError, CheckpointError
from kerasx._storage._format import State
from kerasx._storage._paths import AnyPath
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._runs import RunStore

# A folder of runs is searched to this depth, so that a wrong path doesn't crawl a whole disk.
SEARCH_DEPTH = 3
# A keras-tuner project has this file, and its trials' stores lie this far below it.
ORACLE, TRIAL_DEPTH = "oracle.json", 5
# A run in a bucket counts as running until it has missed this many saves, plus a margin.
_MISSED_SAVES, _MARGIN_SECONDS = 3, 10


@dataclasses.dataclass(frozen=True)
class Best:
    """The best value of one checkpoint's `monitor`. A rewind may leave it without its state."""

    monitor: str
    value: float
    state: AnyPath | None


@dataclasses.dataclass
class SavedRun:
    """The stores of one run. Only the states' JSON is read until a method says otherwise."""

    stores: list[RunStore]

    @functools.cached_property
    def states(self) -> list[State]:
        """Oldest first, without those whose JSON is damaged."""
        paths = self._paths()
        states = list(_store.sound_states(paths, only_json=True))
        _check_is_there(*paths[-1:])
        return states

    @property
    def folder(self) -> AnyPath:
        """What users would call the run."""
        folder = self.stores[0].root
        while not all(_paths.is_below(each.root, folder) for each in self.stores):
            folder = folder.parent
        return folder

    @functools.cached_property
    def phases(self) -> list[Phase]:
        return (
            self._store_of(self.states[-1].path).phases_up_to(self.states[-1])
            if self.states
            else []
        )

    @property
    def status(self) -> str:
        if any(is_locked(each.folder) for each in self.stores):
            return "running"
        if self.diverged_at:
            return "diverged"
        if not self.states:
            return "interrupted"
        store, saved = self._store_of(path := self.states[-1].path), Manifest.of(self.states[-1])
        if store.current is store.index.runs[-1] and store.index.phase > _store.age_of(path).phase:
            return "interrupted"
        if (
            store.current.rewound_to == path.name
            and _store.age_of(path).run != store.current.number
        ):
            return "paused"
        patience = _MISSED_SAVES * saved.interval + _MARGIN_SECONDS
        is_recent = self.is_remote and time.time() - (saved.saved_at or 0) < patience
        return saved.ending or ("running" if is_recent else "interrupted")

    @functools.cached_property
    def diverged_at(self) -> Clock | None:
        """Where the run has stopped saving its weights, or its newest state if that loss is NaN."""
        for store in self.stores:
            if (noted := store.current.diverged) and noted["after"] == store.newest():
                return Clock(noted["epoch"], noted["step"], noted["batch"])
        loss = _codec.decode(Manifest.of(self.states[-1]).logs).get("loss") if self.states else 0
        is_lost = isinstance(loss, float | np.floating) and not np.isfinite(loss)
        return clock_in(self.states[-1]) if is_lost else None

    def _store_of(self, state: AnyPath) -> RunStore:
        return next(each for each in self.stores if each.folder == state.parent)

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.stores[0].folder, Path)

    def bests(self, state: State) -> list[Best]:
        """As they were at that state, those of this run's first store first."""
        records = records_in(state)
        own = [each.folder for each in self.stores]
        found: dict[str, Best] = {}
        for folder in sorted(
            records, key=lambda each: own.index(each) if each in own else len(own)
        ):
            if (record := records[folder]).best is not None:
                path = folder / record.best_state if record.best_state else None
                found.setdefault(record.monitor, Best(record.monitor, record.best, path))
        return list(found.values())

    def history(self, phase: int) -> History:
        """That of the newest phase is in its newest sound state, whose checksums this tests."""
        if (saved := self.phases[phase]).history:
            return self.stores[0].history_of(saved)
        paths = [each for each in self._paths() if _store.age_of(each).phase == phase]
        try:
            state = next(_store.sound_states(reversed(paths)), None)
            _check_is_there(*([] if state else paths))
            return History.of(state, state.read_arrays()) if state else History()
        except FileNotFoundError as error:
            raise ChangedError(f"{error.filename} was pruned while it was being read.") from None

    def _paths(self) -> list[AnyPath]:
        return sorted(
            (path for each in _up_to_date(self.stores) for path in each.states()), key=_store.age_of
        )


def is_locked(folder: AnyPath) -> bool:
    """Whether a live process is known to write there. A bucket can't tell."""
    return isinstance(folder, Path) and _lock.is_taken(folder / _lock.LOCK)


def find_stores(path: AnyPath, depth: int = SEARCH_DEPTH) -> list[RunStore]:
    """Those that `path` names as a `filepath`, or else those in and below that folder."""
    path = _paths.normal(path)
    if named := re.fullmatch(r"run-(\d+)", path.name):
        parent = RunStore(path.parent, run=int(named[1]))
        if parent.exists() and any(each.number == int(named[1]) for each in parent.index.runs):
            return [parent]
    if not path.is_dir():
        return [store for store in [RunStore(Filepath(path).store_folder)] if store.exists()]
    if _store.is_state(path):
        return [RunStore(path.parent)]
    if (store := RunStore(path)).exists():
        return [store, *filter(RunStore.exists, map(RunStore, sorted(path.glob("*.state"))))]
    # A link such as `latest` leads to a store that may be listed under its own name too.
    found = sorted(
        _stores_below(path, depth), key=lambda each: each.folder == each.folder.resolve()
    )
    unique = {each.folder.resolve(): each for each in found}
    return sorted(unique.values(), key=lambda each: each.folder)


def runs_among(stores: list[RunStore]) -> list[SavedRun]:
    """A copy of a run has the same identifier, so a run's stores must also name each other."""
    runs: list[tuple[str, set[AnyPath], list[RunStore]]] = []
    unsaved = []
    for store in stores:
        store.check_index()
        if not (newest := next(store.readable(reversed(store.states())), None)):
            unsaved.append(store)
            continue
        own = newest.content["run"]
        named = {(store.folder / each).resolve() for each in newest.content["series"]}
        if run := next((each for each in runs if each[0] == own and each[1] & named), None):
            run[1].update(named)
            run[2].append(store)
        else:
            runs.append((own, named, [store]))
    for store in unsaved:
        if run := next((each for each in runs if store.folder.resolve() in each[1]), None):
            run[2].append(store)
        else:
            runs.append(("", set(), [store]))
    return sorted((SavedRun(each) for *_, each in runs), key=lambda run: run.stores[0].folder)


def states_so_far(stores: list[RunStore]) -> list[AnyPath]:
    """The states in all the stores, oldest first. They must belong to one run."""
    stores = _up_to_date(stores)
    newest = (n for store in stores for n in list(store.readable(store.states_so_far()[-2:]))[-1:])
    if len(runs := {each.content["run"]: each.path.parent for each in newest}) > 1:
        raise CheckpointError(
            f"These folders hold different runs: {', '.join(map(str, runs.values()))}. "
            "Give the `filepath` of one run."
        )
    return sorted((path for each in stores for path in each.states_so_far()), key=_store.age_of)


def _up_to_date(stores: list[RunStore]) -> list[RunStore]:
    """A new run counts in all the stores of a `fit` once one of them has a state of it."""
    behind = [
        each for each in stores if each.current is not each.index.runs[-1] and each.index.change
    ]
    has_begun = any(each.index.change and each not in behind for each in stores)
    return [each for each in stores if not (has_begun and each in behind)]


def names_of(runs: list[SavedRun]) -> list[AnyPath]:
    """Runs that share a folder are told apart by their stores."""
    counts = collections.Counter(each.folder for each in runs)
    return [each.folder if counts[each.folder] == 1 else each.stores[0].folder for each in runs]


def one_run(path: AnyPath) -> SavedRun:
    runs = runs_among(find_stores(path))
    if not runs:
        raise no_run_at(path)
    if len(runs) > 1:
        example = names_of(runs)[0]
        raise CheckpointError(f"{str(path)!r} holds {len(runs)} runs. Name one, such as {example}.")
    return runs[0]


def no_run_at(path: AnyPath) -> CheckpointError:
    is_there = path.exists()
    reason = "kerasx has saved no state there" if is_there else "there is no such file or folder"
    hint = " Name the folder that holds it." * path.is_file()
    return CheckpointError(f"There is no run at {str(path)!r}: {reason}.{hint}")


def _stores_below(folder: AnyPath, depth: float) -> Iterator[RunStore]:
    if (folder / ORACLE).is_file():
        depth = TRIAL_DEPTH
    if not isinstance(folder, Path):
        list(folder.glob("[!.]*/*"))  # This lists them all at once.
    for child in sorted(each for each in folder.glob("[!.]*") if each.is_dir()):
        with contextlib.suppress(PermissionError):
            if RunStore(child).exists():
                yield from find_stores(child)
            elif depth > 1 or (child / ORACLE).is_file():
                yield from _stores_below(child, depth - 1)


def _check_is_there(*paths: AnyPath) -> None:
    for path in paths:
        if not path.exists():
            raise ChangedError(f"{path} was pruned while it was being read.")
