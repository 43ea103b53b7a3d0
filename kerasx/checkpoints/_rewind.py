"""Takes a run back to one of its kept states. All that came after it is set aside."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._saved_run import SavedRun, records_by_store, root_of
from kerasx.checkpoints._storage import _commit, _kept_files, _seam, _store
from kerasx.checkpoints._storage._format import DamagedError, State
from kerasx.checkpoints._storage._store import Store, age_of


@dataclasses.dataclass
class Rewound:
    """What a rewind has moved.

    Attributes:
        folders: Where it went, one in each store.
        states: The names of the states.
        keras_files: The Keras files that are gone from their places.
    """

    folders: list[Path] = dataclasses.field(default_factory=list)
    states: set[str] = dataclasses.field(default_factory=set)
    keras_files: list[Path] = dataclasses.field(default_factory=list)


def rewind(run: SavedRun, target: State, force: bool = False) -> Rewound:
    """`force` takes a run in a bucket over, though it has saved a short while ago."""
    storage, rewound = _seam.storage_of(target.path), Rewound()
    folders = [*records_by_store(target), *(each.folder for each in run.stores)]
    stores = list(map(Store, dict.fromkeys(folders)))
    for store in stores:
        storage.refresh(store.folder)
    stores = [store for store in stores if store.exists()]
    check_is_stopped(SavedRun(stores), force)
    then = records_by_store(target, with_files=True)
    target.verify()
    name = _store.rewind_name(time.time())
    with contextlib.ExitStack() as claims:
        for store in stores:
            claims.callback(store.lock().release)
        later = {store.folder: _later_states(store, target) for store in stores}
        stores = [store for store in stores if later[store.folder]]
        now = {store.folder: _record_now(store) for store in stores}
        for store in stores:
            if files := now[store.folder]["files"]:
                storage.refresh(root_of(store), max(file.count("/") for file in files))
        for store in stores:
            claims.callback(storage.claim(store.folder, root_of(store), _seam.Limits()))
        for store in stores:
            aside, records = store.folder / name, (then.get(store.folder), now[store.folder])
            rewound.keras_files += _set_keras_files_aside(store, aside, target.path.name, *records)
            _set_states_aside(store, later[store.folder], aside)
            _forget_later_phases(store, target)
            rewound.folders.append(aside)
            rewound.states.update(path.name for path in later[store.folder])
        storage.wait()
    return rewound


def check_is_stopped(run: SavedRun, force: bool) -> None:
    if run.status == "running" and not (force and run.is_remote):
        remedy = " If it has just been killed, pass --force." * run.is_remote
        raise CheckpointError(f"The run in {run.folder} is going. Stop it first.{remedy}")


def _forget_later_phases(store: Store, target: State) -> None:
    """A phase's origin has the CSV logs as they were when the phase before it had finished."""
    is_finished = target.content.get("saving", {}).get("end") == "finished"
    with contextlib.suppress(DamagedError):
        if (origin := store.origin()) and origin.get("phase", 0) > target.phase + is_finished:
            store.write_origin({**origin, "phase": target.phase, "logs": {}})


def _later_states(store: Store, target: State) -> list[Path]:
    return [path for path in store.states() if age_of(path) > age_of(target.path)]


def _record_now(store: Store) -> dict[str, Any]:
    newest = store.newest_record()
    return newest[1] if newest else {"files": [], "best_file": None, "best_state": None}


def _set_keras_files_aside(
    store: Store, aside: Path, state: str, then: dict[str, Any] | None, now: dict[str, Any]
) -> list[Path]:
    """Each gets a link in `aside`. Those that were written after the state leave their places."""
    root, earlier = root_of(store), set(then["files"] if then else ())
    # Any save may have replaced a file of the same name, unless that is still the same best.
    rewritten = set(now["files"][-1:]) | {now["best_file"]}
    if then and (then["best_file"], then["best_state"]) == (now["best_file"], now["best_state"]):
        rewritten.discard(now["best_file"])
    gone = []
    for file in now["files"]:
        if ".." in Path(file).parts or Path(file).is_absolute() or not (root / file).is_file():
            continue
        _seam.fetch(root / file)
        (aside / file).parent.mkdir(parents=True, exist_ok=True)
        _commit.link((root / file).resolve(), aside / file)
        if file in rewritten or file not in earlier:
            (root / file).resolve().unlink()
            gone.append(root / file)
    _seam.fetch(store.folder / _kept_files.FOLDER)
    _kept_files.KeptFiles(store.folder, root).put_back(state)
    return [path for path in gone if not path.exists()]


def _set_states_aside(store: Store, states: list[Path], aside: Path) -> None:
    """The newest goes first, so that a kill leaves the run at one of its own states."""
    aside.mkdir(exist_ok=True)
    if store.origin_file.exists():
        _commit.link(store.origin_file, aside / _store.ORIGIN)
    for path in reversed(states):
        _seam.fetch(path)
        for state in _store.readable_states([path]):
            state.take_pieces_from_pool()
        path.rename(aside / path.name)
        if (kept := store.folder / _kept_files.FOLDER / path.name).exists():
            (aside / _kept_files.FOLDER).mkdir(exist_ok=True)
            kept.rename(aside / _kept_files.FOLDER / path.name)
    _commit.sync(store.folder)
