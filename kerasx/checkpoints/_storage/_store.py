"""A folder of states."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kerasx._fit._clock import Clock
from kerasx._messages import warn
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage import _format, _paths
from kerasx.checkpoints._storage._format import ARRAYS, DOCUMENT, DamagedError, State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._record import Record

ORIGIN = "kerasx.json"
KEPT = "kept"
_STATE = re.compile(r"(?:phase-(\d+)-)?epoch-(\d+)-step-(\d+)", re.ASCII)

# For each store, this has the finished phase that the process is passing through, because the
# script must not see later phases.
_horizons: dict[AnyPath, int] = {}


class AllDamagedError(CheckpointError):
    """There are states, and none passes its checksums."""


class Age(NamedTuple):
    """The sort key of states. The step comes first, as `initial_epoch` can set the epoch back."""

    phase: int
    step: int
    epoch: int


def state_name(phase: int, clock: Clock) -> str:
    prefix = f"phase-{phase + 1:02d}-" if phase else ""
    return f"{prefix}epoch-{clock.epoch:04d}-step-{clock.step:08d}"


def rewind_name(timestamp: float) -> str:
    return f"rewound-{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y%m%d-%H%M%S-%f}"


def is_state_name(name: str) -> bool:
    return bool(_STATE.fullmatch(name))


def is_state(path: AnyPath) -> bool:
    """A folder on a disk is committed whole, so one with half of a state is a damaged state."""
    names = (DOCUMENT, ARRAYS) if isinstance(path, Path) else (DOCUMENT,)
    return is_state_name(path.name) and any((path / name).is_file() for name in names)


def age_of(state: AnyPath | str) -> Age:
    match = _STATE.fullmatch(state if isinstance(state, str) else state.name)
    assert match
    return Age(int(match[1] or 1) - 1, int(match[3]), int(match[2]))


class Store:
    """The states of one `filepath`, and a record of how their run began."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder, self.storage = folder, _paths.storage_of(folder)
        self.origin_file = folder / ORIGIN
        self._opened: dict[AnyPath, State] = {}
        self.is_replaced = False

    @property
    def root(self) -> AnyPath:
        """The folder that the store's Keras files are in or below."""
        return self.folder.parent if self.folder.suffix == ".state" else self.folder

    def exists(self) -> bool:
        return self.origin_file.is_file() or bool(self.all_states())

    def all_states(self) -> list[AnyPath]:
        """Returns the folders of the states, oldest first, with those that are on their way out."""
        if not isinstance(self.folder, Path):
            list(self.folder.glob("*epoch-*/*"))  # This lists them all at once.
        return sorted(filter(is_state, self.folder.glob("*epoch-*")), key=age_of)

    def states(self) -> list[AnyPath]:
        """Returns the run's states, oldest first."""
        paths = self.all_states()
        if rewind := self.unfinished_rewind():
            return [path for path in paths if age_of(path) <= age_of(rewind["to"])]
        old = self.replaced_states()
        # A run that is to be overwritten counts until the new one has a state.
        return [path for path in paths if path not in old] or ([] if self.is_replaced else paths)

    def replaced_states(self) -> list[AnyPath]:
        """The states that `resume="overwrite"` has found. A new state may have taken a name."""
        if not (replacing := self.notes.get("replacing")):
            return []
        paths = [path for path in self.all_states() if path.name in replacing["states"]]
        new = [n.path for n in self.readable(paths) if n.content["run"] == replacing["run"]]
        return [path for path in paths if path not in new]

    def unfinished_rewind(self) -> dict[str, Any] | None:
        """A rewind is noted in each of its stores, and counts once the first has the note."""
        if not (rewind := self.notes.get("rewind")):
            return None
        first = Store(_paths.normal(self.folder / rewind["stores"][0])).notes.get("rewind")
        return rewind if first and first["aside"] == rewind["aside"] else None

    def states_so_far(self) -> list[AnyPath]:
        """Returns the states that the script would have saved by now, had it never been stopped."""
        horizon = _horizons.get(self.folder.resolve(), float("inf"))
        return [path for path in self.states() if age_of(path).phase <= horizon]

    def readable(self, paths: Iterable[AnyPath]) -> Iterator[State]:
        """The states whose JSON is sound. Each is read once."""
        for path in paths:
            with contextlib.suppress(DamagedError):
                self._opened[path] = self._opened.get(path) or State.open(path)
            if path in self._opened:
                yield self._opened[path]

    def records(self, paths: Iterable[AnyPath]) -> Iterator[tuple[AnyPath, Record]]:
        """This store's record in each of the states that can be read."""
        for state in self.readable(paths):
            with contextlib.suppress(DamagedError):
                yield state.path, state.record(with_files=True)

    def newest_record(self, last_phase: float = float("inf")) -> tuple[AnyPath, Record] | None:
        paths = [path for path in self.states() if age_of(path).phase <= last_phase]
        return next(self.records(reversed(paths)), None)

    def hide_phases_after(self, phase: int | None) -> None:
        _horizons.pop(self.folder.resolve(), None)
        if phase is not None:
            _horizons[self.folder.resolve()] = phase

    def rewinds(self) -> list[str]:
        """The names of the folders that rewinds have left, oldest first."""
        names = {path.name for path in self.folder.glob("rewound-*")}
        return sorted(names | {each["aside"] for each in [self.unfinished_rewind()] if each})

    def origin(self) -> dict[str, Any] | None:
        """How the run began, which matters until its first state is saved."""
        return _format.read_document(self.origin_file) if self.exists() else None

    @functools.cached_property
    def notes(self) -> dict[str, Any]:
        """The origin as far as it can be read. It also has any overwrite or rewind under way."""
        with contextlib.suppress(DamagedError):
            return _format.read_document(self.origin_file)
        return {}

    def check_origin(self) -> None:
        """Refuses a newer format. States make up for a damaged record."""
        try:
            self.origin()
        except DamagedError as damage:
            if not self.states():
                raise CheckpointError(f"{damage}, and there is no state beside it.") from None
            warn(f"{damage}. The states beside it are enough to go on.")


def sound_states(paths: Iterable[AnyPath]) -> Iterator[State]:
    """The states among `paths` that pass their checksums, with a warning for each that doesn't.

    Raises if there are states and none passes, so that a run never silently starts from zero.
    """
    damages: list[DamagedError] = []
    found = False
    for path in paths:
        try:
            state = State.open(path)
            state.verify()
        except (DamagedError, FileNotFoundError) as damage:
            # A state that is gone isn't damaged: a running process has just pruned it.
            if not isinstance(path, Path) and isinstance(damage, FileNotFoundError):
                raise  # The temporary copy was deleted, which says nothing of the state.
            if path.exists():
                damages.append(DamagedError(damage))
            continue
        found = True
        _warn_of(damages)
        yield state
    if damages and not found:
        raise AllDamagedError(
            f"Every saved state is damaged: {'; '.join(map(str, damages))}. Put back a copy, or "
            'pass `resume="overwrite"` to start afresh.'
        )
    _warn_of(damages)


def states_of_one_run(stores: Iterable[Store]) -> list[AnyPath]:
    """The states in all the stores, oldest first. They must belong together."""
    paths, runs, stores = [], {}, list(stores)
    # An overwrite counts in all its stores once one of them has a state of the new run.
    for store in (each for each in stores if each.notes.get("replacing")):
        newest = (state for other in stores for state in other.readable(other.states()[-1:]))
        store.is_replaced |= store.notes["replacing"]["run"] in [n.content["run"] for n in newest]
    for store in stores:
        states = store.states_so_far()
        paths += states
        for state in readable_states(reversed(states)):
            runs[state.content["run"]] = store.folder
            break
    if len(runs) > 1:
        raise CheckpointError(
            f"These folders hold different runs: {', '.join(map(str, runs.values()))}. "
            "Give the `filepath` of one run."
        )
    return sorted(paths, key=age_of)


def readable_states(paths: Iterable[AnyPath]) -> Iterator[State]:
    """The states whose JSON is sound, whatever their arrays are like."""
    for path in paths:
        try:
            yield State.open(path)
        except DamagedError:
            continue


def _warn_of(damages: list[DamagedError]) -> None:
    while damages:
        warn(f"Passing over a damaged checkpoint: {damages.pop(0)}.")
