"""Takes a run back to one of its kept states. All that came after it is set aside.

One note decides it. All that follows the note can be done again, so a start finishes what a kill
has cut short.
"""

import contextlib
import dataclasses
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._recorded_files import WRITTEN, RecordedFiles, is_inside
from kerasx.checkpoints._saved_run import SavedRun
from kerasx.checkpoints._state._history import History
from kerasx.checkpoints._storage import _codec, _commit, _paths, _store
from kerasx.checkpoints._storage._disk import Limits
from kerasx.checkpoints._storage._format import DamagedError, State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._record import Record
from kerasx.checkpoints._storage._store import Store, age_of
from kerasx.checkpoints._storage._writable_store import WritableStore


@dataclasses.dataclass
class Rewound:
    """What a rewind has moved.

    Attributes:
        folders: Where it went, one in each store.
        states: The names of the states.
        keras_files: The Keras files that are gone from their places.
    """

    folders: list[AnyPath] = dataclasses.field(default_factory=list)
    states: set[str] = dataclasses.field(default_factory=set)
    keras_files: list[AnyPath] = dataclasses.field(default_factory=list)


def rewind(run: SavedRun, target: State, force: bool = False) -> Rewound:
    """`force` takes a run in a bucket over, though it has saved a short while ago."""
    folders = dict.fromkeys(
        [target.path.parent, *target.records(), *(n.folder for n in run.stores)]
    )
    stores = [store for store in map(WritableStore, folders) if store.exists()]
    check_is_stopped(SavedRun([*stores]), force)
    target.verify()
    with contextlib.ExitStack() as claims:
        for store in stores:
            store.claim(Limits())
            claims.callback(store.release)
        rewound = finish(stores[0], stores)
        if any(_later_states(store, target.path.name) for store in stores):
            note: dict[str, Any] = {
                "to": target.path.name,
                "aside": _store.rewind_name(time.time()),
            }
            note["rows"] = _rows_of_later_phases(stores, target)
            for store in reversed(stores):
                ways = [_paths.relative(each.folder, store.folder) for each in stores]
                store.note(rewind={**note, "stores": ways})
            rewound = finish(stores[0], stores)
    return rewound


def finish(store: WritableStore, claimed: Sequence[WritableStore]) -> Rewound:
    """Carries out the rewind that a store has a note of, if any, in all of the run's stores."""
    rewound, at_hand = Rewound(), {each.folder.resolve(): each for each in claimed}
    if not (note := store.unfinished_rewind()):
        return rewound
    folders = [_paths.normal(store.folder / way) for way in note["stores"]]
    stores = [at_hand.get(each.resolve()) or WritableStore(each) for each in folders]
    with contextlib.ExitStack() as claims:
        for each in set(stores) - set(claimed):
            each.claim(Limits())
            claims.callback(each.release)
        target = State.open(stores[0].folder / note["to"])
        records = target.records(with_files=True)
        for each, folder in zip(stores, folders, strict=True):
            if later := _later_states(each, note["to"]):
                aside = WritableStore(each.folder / note["aside"])
                then = records.get(folder, Record(""))
                rewound.keras_files += _set_aside(each, later, aside, then)
                rewound.folders.append(aside.folder)
                rewound.states.update(path.name for path in later)
        for each in reversed(stores):
            each.note(rewind=None, rewound_rows=note["rows"], **_phase_of_origin(each, target))
    return rewound


def check_is_stopped(run: SavedRun, force: bool) -> None:
    if run.status == "running" and not (force and run.is_remote):
        remedy = " If it has just been killed, pass --force." * run.is_remote
        raise CheckpointError(f"The run in {run.folder} is going. Stop it first.{remedy}")


def _rows_of_later_phases(stores: Sequence[Store], target: State) -> list[int]:
    """Checksums of those phases' rows in CSV logs, which a start would take for another run's."""
    found = set(stores[0].notes.get("rewound_rows", ()))
    paths = sorted((path for store in stores for path in store.states()), key=age_of)
    ends = {age_of(path).phase: path for path in paths if age_of(path).phase > target.phase}
    for state in _store.readable_states(ends.values()):
        with contextlib.suppress(DamagedError):
            state.verify()
            count = len(History.of(state, arrays := state.read_arrays()).epochs)
            for saved in state.content["tracked"].values():
                if count and isinstance(saved, dict) and saved.keys() >= {"rows", "keys", "epoch"}:
                    rows = _codec.decode(saved["rows"], arrays).splitlines(keepends=True)
                    found.update(map(zlib.crc32, rows[-count:]))
    return sorted(found)


def _phase_of_origin(store: Store, target: State) -> dict[str, Any]:
    """A phase's origin has the CSV logs as they were when the phase before it had finished."""
    is_finished = target.content.get("saving", {}).get("end") == "finished"
    is_later = store.notes.get("phase", 0) > target.phase + is_finished
    return {"phase": target.phase, "logs": {}} if is_later else {}


def _later_states(store: Store, target: str) -> list[AnyPath]:
    return [path for path in store.all_states() if age_of(path) > age_of(target)]


def _set_aside(
    store: WritableStore, later: list[AnyPath], aside: WritableStore, then: Record
) -> list[AnyPath]:
    """Copies all that is later, and only then deletes it. Returns the Keras files that are gone."""
    storage, files = store.storage, RecordedFiles(store, store.root)

    def copy(source: AnyPath, target: AnyPath) -> None:
        if source.is_file() and not target.is_file():
            storage.copy(source, target, store.folder)

    if isinstance(aside.folder, Path):
        _commit.clear_leftovers(aside.folder)
    for state in store.readable(later):
        aside.add_copy(state)
    if not aside.origin_file.is_file():
        aside.write_origin({**store.notes, "rewind": None, "replacing": None})
    records = [record for _, record in store.records(later)]
    names = _rewritten(then, records[-1]) if records else []
    names += [
        name for name, each in files.last_written() if age_of(each.state) >= age_of(later[-1])
    ]
    names = list(filter(is_inside, dict.fromkeys(names)))
    versions = [each for n in records for each in n.files.items() if each not in then.files.items()]
    earlier = store.records(path for path in store.all_states() if path not in later)
    needed = {files.kept_copy(*each) for _, record in earlier for each in record.files.items()}
    versions = [
        each for each in versions if is_inside(each[0]) and files.kept_copy(*each) not in needed
    ]
    for each in versions:
        copy(files.kept_copy(*each), RecordedFiles(aside, aside.folder).kept_copy(*each))
    for name in names:
        copy(store.root / name, aside.folder / name)
    storage.wait()
    gone = [n for n in names if not (n in then.files and files.write_again(n, then.files[n]))]
    files.delete(gone, through_links=True)
    for name in set(then.best_and_newest_file) - set(names):
        if not (store.root / name).is_file():
            files.write_again(name, then.files[name])
    files.release(versions)
    copy(store.folder / WRITTEN, aside.folder / WRITTEN)
    storage.delete([store.folder / WRITTEN], store.folder)
    storage.wait()
    store.remove(later)
    return [store.root / name for name in gone if (aside.folder / name).is_file()]


def _rewritten(then: Record, now: Record) -> list[str]:
    """The names of the files that have been written or deleted since."""
    names = [n for n in {**then.files, **now.files} if then.files.get(n) != now.files.get(n)]
    # Earlier formats tell only by the names: any save may have replaced the best or the newest.
    is_same_best = (then.best_file, then.best_state) == (now.best_file, now.best_state)
    replaced = set(now.best_and_newest_file) - ({now.best_file} if is_same_best else set())
    unknown = {n for n in then.files.keys() & now.files.keys() if not now.files[n].checksum}
    unchanged = unknown - replaced
    return [name for name in names if name not in unchanged]
