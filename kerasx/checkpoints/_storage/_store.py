"""A folder of states."""

import contextlib
import datetime
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from kerasx._fit._clock import Clock
from kerasx._messages import warn
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage import _commit, _format, _pieces
from kerasx.checkpoints._storage._format import DamagedError, State
from kerasx.checkpoints._storage._lock import Lock

ORIGIN = "kerasx.json"
LOCK = "kerasx.lock"
DAMAGED = ".damaged"
_STATE = re.compile(r"(?:phase-(\d+)-)?epoch-(\d+)-step-(\d+)", re.ASCII)

# For each store, this has the finished phase that the process is passing through, because the
# script must not see later phases.
_horizons: dict[Path, int] = {}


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


def is_state(path: Path) -> bool:
    return is_state_name(path.name) and path.is_dir()


def age_of(path: PurePath) -> Age:
    match = _STATE.fullmatch(path.name)
    assert match
    return Age(int(match[1] or 1) - 1, int(match[3]), int(match[2]))


class Store:
    """The states of one `filepath`, and a record of how their run began."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def origin_file(self) -> Path:
        return self.folder / ORIGIN

    def exists(self) -> bool:
        return self.origin_file.exists() or bool(self.states())

    def states(self) -> list[Path]:
        """Returns the folders of the states, oldest first."""
        return sorted(filter(is_state, self.folder.glob("*epoch-*")), key=age_of)

    def states_so_far(self) -> list[Path]:
        """Returns the states that the script would have saved by now, had it never been stopped."""
        horizon = _horizons.get(self.folder.resolve(), float("inf"))
        return [path for path in self.states() if age_of(path).phase <= horizon]

    def newest_record(self, last_phase: float = float("inf")) -> tuple[Path, dict[str, Any]] | None:
        """Returns the newest state with a readable record of this store, and that record."""
        paths = [path for path in self.states() if age_of(path).phase <= last_phase]
        for state in readable_states(reversed(paths)):
            with contextlib.suppress(DamagedError):
                return state.path, state.records(with_files=True)["."]
        return None

    def hide_phases_after(self, phase: int | None) -> None:
        _horizons.pop(self.folder.resolve(), None)
        if phase is not None:
            _horizons[self.folder.resolve()] = phase

    def rewinds(self) -> list[str]:
        """The names of the folders that rewinds have left, oldest first."""
        return sorted(path.name for path in self.folder.glob("rewound-*"))

    def lock(self) -> Lock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return Lock(self.folder / LOCK)

    def origin(self) -> dict[str, Any] | None:
        """How the run began, which matters until its first state is saved."""
        return _format.read_document(self.origin_file) if self.exists() else None

    def write_origin(self, origin: dict[str, Any]) -> None:
        with _commit.committing(self.origin_file) as staged:
            _format.write_document(staged, origin)
        _commit.sync(self.folder.parent)

    def check_origin(self) -> None:
        """Refuses a newer format. States make up for a damaged record."""
        try:
            self.origin()
        except DamagedError as damage:
            if not self.states():
                raise CheckpointError(f"{damage}, and there is no state beside it.") from None
            warn(f"{damage}. The states beside it are enough to go on.")

    def set_aside_after(self, name: str) -> None:
        """Renames the damaged states that a resume passed over, as their names will come again."""
        for path in self.states():
            if age_of(path) > age_of(Path(name)):
                aside = path.with_name(f"{path.name}{DAMAGED}")
                if aside.exists():
                    _commit.remove(aside)
                path.rename(aside)

    def keep_only(self, names: Iterable[str]) -> None:
        kept = set(names)
        for path in self.states():
            if path.name not in kept:
                _commit.remove(path)
        for pool in filter(Path.is_dir, (self.folder / name for name in _pieces.POOLS)):
            states = readable_states(self.states())
            if all(each.content.get("pool") != pool.name for each in states):
                _commit.remove(pool)


def sound_states(paths: Iterable[Path]) -> Iterator[State]:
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


def states_of_one_run(stores: Iterable[Store]) -> list[Path]:
    """The states in all the stores, oldest first. They must belong together."""
    paths, runs = [], {}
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


def readable_states(paths: Iterable[Path]) -> Iterator[State]:
    """The states whose JSON is sound, whatever their arrays are like."""
    for path in paths:
        try:
            yield State.open(path)
        except DamagedError:
            continue


def _warn_of(damages: list[DamagedError]) -> None:
    while damages:
        warn(f"Passing over a damaged checkpoint: {damages.pop(0)}.")
