"""A run as it lies in its folders, read without Keras and without any change."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from pathlib import Path

from kerasx._messages import warn
from kerasx.checkpoints._checkpoint import ChangedError, CheckpointError
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._state._history import History
from kerasx.checkpoints._storage import _lock, _paths, _store
from kerasx.checkpoints._storage._format import DamagedError, State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._store import Store

# A folder of runs is searched to this depth, so that a wrong path doesn't crawl a whole disk.
SEARCH_DEPTH = 3
# A keras-tuner project has this file, and its trials' stores lie this far below it.
ORACLE, TRIAL_DEPTH = "oracle.json", 4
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

    stores: list[Store]

    @functools.cached_property
    def states(self) -> list[State]:
        """Oldest first, without those whose JSON is damaged."""
        paths, states, damages = self._paths(), [], []
        for path in paths:
            try:
                states.append(State.open(path))
            except DamagedError as damage:
                _check_is_there(path)
                damages.append(damage)
        if damages and not states:
            raise CheckpointError(f"Every saved state is damaged: {damages[-1]}.")
        for each in damages:
            warn(f"Passing over a damaged checkpoint: {each}.")
        return states

    @property
    def folder(self) -> AnyPath:
        """What users would call the run."""
        folder = self.stores[0].root
        while not all(_paths.is_below(each.root, folder) for each in self.stores):
            folder = folder.parent
        return folder

    @property
    def phase_ends(self) -> list[State]:
        return list({each.phase: each for each in self.states}.values())

    @property
    def status(self) -> str:
        if any(is_locked(each.folder) for each in self.stores):
            return "running"
        if not self.states:
            return "interrupted"
        newest = self.states[-1]
        saved_at = newest.content.get("saving", {}).get("time", 0)
        if any(each.name > _store.rewind_name(saved_at) for each in self.rewinds):
            return "paused"
        with contextlib.suppress(DamagedError):
            if any((each.origin() or {}).get("phase", 0) > newest.phase for each in self.stores):
                return "interrupted"
        if not (saving := newest.content.get("saving")):
            # Earlier formats don't say how a `fit` ended.
            return "interrupted" if newest.clock.batch else "paused"
        patience = _MISSED_SAVES * saving["interval"] + _MARGIN_SECONDS
        is_recent = self.is_remote and time.time() - saving["time"] < patience
        return saving["end"] or ("running" if is_recent else "interrupted")

    @property
    def rewinds(self) -> list[AnyPath]:
        return [each.folder / name for each in self.stores for name in each.rewinds()]

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.stores[0].folder, Path)

    def bests(self, state: State) -> list[Best]:
        """As they were at that state, those of this run's first store first."""
        records = state.records()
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
        """From the phase's newest sound state, whose checksums this tests."""
        paths = [each for each in self._paths() if _store.age_of(each).phase == phase]
        try:
            state = next(_store.sound_states(reversed(paths)), None)
            if state is None:
                _check_is_there(*paths)
                return History()
            return History.of(state, state.read_arrays())
        except FileNotFoundError as error:
            raise ChangedError(f"{error.filename} was pruned while it was being read.") from None

    def _paths(self) -> list[AnyPath]:
        return sorted((path for each in self.stores for path in each.states()), key=_store.age_of)


def is_locked(folder: AnyPath) -> bool:
    """Whether a live process is known to write there. A bucket can't tell."""
    return isinstance(folder, Path) and _lock.is_taken(folder / _lock.LOCK)


def find_stores(path: AnyPath) -> list[Store]:
    """Those that `path` names as a `filepath`, or else those in and below that folder."""
    path = _paths.normal(path)
    if not path.is_dir():
        return [store for store in [Store(Filepath(path).store_folder)] if store.exists()]
    if _store.is_state(path):
        return [Store(path.parent)]
    if (store := Store(path)).exists():
        return [store, *map(Store, sorted(path.glob("*.state")))]
    # A link such as `latest` leads to a store that may be listed under its own name too.
    found = sorted(
        _stores_below(path, SEARCH_DEPTH), key=lambda each: each.folder == each.folder.resolve()
    )
    unique = {each.folder.resolve(): each for each in found}
    return sorted(unique.values(), key=lambda each: each.folder)


def runs_among(stores: list[Store]) -> list[SavedRun]:
    """A copy of a run has the same identifier, so a run's stores must also name each other."""
    runs: list[tuple[str, set[AnyPath], list[Store]]] = []
    unsaved = []
    for store in stores:
        store.check_origin()
        if not (newest := next(_store.readable_states(reversed(store.states())), None)):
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


def _stores_below(folder: AnyPath, depth: float) -> Iterator[Store]:
    if (folder / ORACLE).is_file():
        depth = TRIAL_DEPTH
    if not isinstance(folder, Path):
        list(folder.glob("[!.]*/*"))  # This lists them all at once.
    for child in sorted(each for each in folder.glob("[!.]*") if each.is_dir()):
        with contextlib.suppress(PermissionError):
            if Store(child).exists():
                yield from find_stores(child)
            elif depth > 1 or (child / ORACLE).is_file():
                yield from _stores_below(child, depth - 1)


def _check_is_there(*paths: AnyPath) -> None:
    for path in paths:
        if not path.exists():
            raise ChangedError(f"{path} was pruned while it was being read.")
