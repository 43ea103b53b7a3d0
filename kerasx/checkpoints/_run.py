"""The stores of one `fit`: locks them, and commits each state to those that are due."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasx._messages import warn
from kerasx._model import _processes
from kerasx.checkpoints import _start
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._destination import Destination, Record
from kerasx.checkpoints._start import Start
from kerasx.checkpoints._state import _model_state, _sharded
from kerasx.checkpoints._storage import _codec, _commit, _format, _pieces, _store
from kerasx.checkpoints._storage._codec import Arrays
from kerasx.checkpoints._storage._copies import Copies
from kerasx.checkpoints._storage._format import State
from kerasx.checkpoints._storage._lock import Lock
from kerasx.checkpoints._storage._seam import Storage
from kerasx.checkpoints._storage._writer import Writer


class Run:
    """Saves a run to all its destinations.

    Every state holds the records of all the destinations, so any one store can resume them.
    """

    def __init__(self, destinations: Sequence[Destination], model: keras.Model) -> None:
        self.destinations, self._model = destinations, model
        self._locks: dict[Path, Lock] = {}
        self._claims = contextlib.ExitStack()
        self._writer, self._copies = Writer(), Copies()
        self._last_file: threading.Thread | None = None
        self._saved: dict[Path, str] = {}
        self._pruned: list[tuple[Destination, set[str]]] = []
        self._non_finite: list[str] = []
        self._has_warned_of_non_finite = False

    @property
    def storage(self) -> Storage:
        return self.destinations[0].filepath.storage

    # Starting

    def refresh(self) -> None:
        """Finds out what the storage holds now."""
        if any(each.filepath.storage is not self.storage for each in self.destinations):
            raise CheckpointError(
                "The checkpoints of one `fit` resume together, so they must all be local, or all "
                "be in one bucket with the same `storage_options`. Received: "
                f"{[each.filepath.text for each in self.destinations]}"
            )
        for each in self.destinations:
            each.filepath.refresh()

    def lock_existing(self) -> None:
        self._lock(each for each in self.destinations if each.store.exists())

    def read_records(self, start: Start, state: State | None) -> None:
        """Gives each destination its record from `state`, or else its own newest record."""
        records = _records(state) if state else {}
        for each in self.destinations:
            if record := records.get(each.store.folder.resolve()):
                each.adopt(record)
            elif newest := each.store.newest_record(start.phase):
                path, record = newest[0], Record(**newest[1])
                is_own_phase = _store.age_of(path).phase == start.phase
                each.adopt(record) if is_own_phase else each.follow(record, path.name)

    def claim_folders(self, start: Start, state: State | None) -> None:
        """Takes the folders for this run. It is the first change on disk, after all the checks."""
        if _processes.is_chief():
            self._clear_folders(start, state)
            for each in self.destinations:
                self._set_keras_files_back(each, start, state)
        _processes.wait_for_all()
        for each in self.destinations:
            each.store.hide_phases_after(start.phase if start.has_later_phases else None)
            if state and (each.store.folder / state.path.name).exists():
                self._saved[each.store.folder] = state.path.name

    def _clear_folders(self, start: Start, state: State | None) -> None:
        self._lock(self.destinations)
        for each in self.destinations:
            root = each.filepath.root
            self._claims.callback(self.storage.claim(each.store.folder, root, each.limits))
            _commit.clear_leftovers(each.store.folder)
            if each.resume == "overwrite":
                _start.erase(each)
            else:
                _start.keep_foreign_file(each)
        if state is None or start.has_later_phases:
            return
        name, records = state.path.name, _records(state)
        for each in self.destinations:
            each.store.set_aside_after(name)
            record = records.get(each.store.folder.resolve())
            if record and record.was_due and not (each.store.folder / name).exists():
                # A kill came between two stores' commits.
                sharded, stored = state.content.get("sharded", ()), state.read_arrays()
                arrays = {key: np.asarray(stored[key]) for key in stored if key not in sharded}
                shards = state.path / _format.SHARDED if sharded else None
                self._commit(each, name, state.content, records, arrays, shards)

    @staticmethod
    def _set_keras_files_back(destination: Destination, start: Start, state: State | None) -> None:
        """Puts back the Keras files of the current phase, and keeps those that they displace."""
        store = destination.store
        if not (destination.filepath.has_keras_files and (newest := store.newest_record())):
            return
        kept, (path, record) = destination.kept_files, newest
        if _store.age_of(path).phase != start.phase:
            kept.keep(path.name, record["files"])
        if state and (at_hand := store.newest_record(start.phase)):
            kept.put_back(at_hand[0].name)
        if _store.age_of(path).phase == start.phase:
            kept.release(path.name)

    def keep_keras_files(self, name: str, stopped_at: Callable[[], float | None]) -> None:
        """Keeps a state's Keras files, as files for part of an epoch may be written later."""
        self.wait()
        for each in self.destinations if _processes.is_chief() else ():
            if each.filepath.has_keras_files:
                each.kept_files.keep(name, each.record.files)
        self.storage.wait(stopped_at)

    # Saving

    def save(
        self, name: str, capture: Callable[[Arrays], dict[str, Any]], everywhere: bool = False
    ) -> bool:
        """Saves to the destinations that are due, or to all that don't have this state yet.

        Returns whether there was any.
        """
        for each in self.destinations:
            has_it = self._saved.get(each.store.folder) == name
            each.is_due = (each.is_due or everywhere) and not has_it
        if not (due := [each for each in self.destinations if each.is_due]):
            return False
        self._await_writer()
        arrays: Arrays = {}
        content = capture(arrays)
        records = {each.store.folder.resolve(): each.seal(name) for each in self.destinations}
        self._saved.update({each.store.folder: name for each in due})
        sharded = {key: arrays.pop(key) for key in list(arrays) if _sharded.is_sharded(arrays[key])}
        if place := _model_state.non_finite(content["model"], sharded):
            self._non_finite.append(place)
            return True
        shards = _commit.shared_staging(due[0].store.folder, name) if sharded else None
        copies, digests = self._copy(content["model"], arrays if _processes.is_chief() else {})
        if shards:
            content["sharded"] = _sharded.describe(sharded)
            self._writer.start(_sharded.start_saving(sharded, shards))
        if not _processes.is_chief():
            return True
        self._start_keras_files(copies)

        def write() -> None:
            if place := _model_state.non_finite(content["model"], copies):
                self._non_finite.append(place)
                return
            for each in due:
                self._commit(each, name, content, records, copies, shards, digests)
            for each in due:
                self._pruned.append((each, each.prune(records[each.store.folder.resolve()])))
            self.storage.publish()

        self._writer.start(write)
        if shards:
            self._writer.start(functools.partial(_commit.remove, shards))
        if not all(each.background for each in due):
            self.wait()
        return True

    def _copy(self, model: dict[str, Any], arrays: Arrays) -> tuple[Arrays, dict[str, str]]:
        """Copies the arrays. Returns the copies, and digests of those likely to stay unchanged."""
        trained, frozen = _model_state.trained_and_frozen(model, arrays)
        others = {key for key in arrays.keys() - trained if not key.endswith(_codec.GROWS)}
        self._copies.take(arrays, steady=others)
        digests = self._copies.digests
        # A callback's best weights have the frozen ones once more.
        known = {digests[key] for key in frozen}
        large = {key for key in others if arrays[key].nbytes >= _pieces.WORTH_A_FILE}
        return self._copies.arrays, {k: d for k, d in digests.items() if k in large or d in known}

    def start_keras_files(self) -> None:
        """Starts to write the Keras files that no state has started, before variables change."""
        if any(each.unwritten_file for each in self.destinations):
            self._await_writer()
            arrays: Arrays = {}
            model = _model_state.capture(self._model, arrays)
            whole = {key: each for key, each in arrays.items() if not _sharded.is_sharded(each)}
            self._start_keras_files(self._copy(model, whole)[0])

    def _start_keras_files(self, copies: Arrays) -> None:
        for each in self.destinations:
            if write := each.unwritten_file:
                each.unwritten_file = None
                self._last_file = self._writer.start(functools.partial(write, copies))

    def is_writing_keras_files(self) -> bool:
        is_under_way = bool(self._last_file and self._last_file.is_alive())
        return is_under_way or any(each.unwritten_file for each in self.destinations)

    def finish_keras_files(self) -> None:
        self.start_keras_files()
        if self._last_file:
            self._last_file.join()
        self._writer.raise_failure()

    def raise_failure(self) -> None:
        self._writer.raise_failure()
        self.storage.report()

    def wait(self) -> None:
        """Waits for the local files."""
        self.start_keras_files()
        self._await_writer()

    def _await_writer(self) -> None:
        self._writer.wait()
        for each in self.destinations:
            each.spare_disk()
        while self._pruned:
            destination, files = self._pruned.pop()
            if files:
                record = destination.record
                record.files = [each for each in record.files if each not in files]
        if self._non_finite and not self._has_warned_of_non_finite:
            self._has_warned_of_non_finite = True
            warn(
                f"The weights at {self._non_finite[0]} are no longer finite, so the state is not "
                "being saved. The last finite one is kept, and a restart goes on from it."
            )

    def close(self, stopped_at: float) -> None:
        """Releases the folders. Even after an error, what is saved gets time to reach a bucket."""
        Writer.settle()
        while self._locks:
            self._locks.popitem()[1].release()
        with self._claims, contextlib.suppress(CheckpointError):
            self.storage.wait(lambda: stopped_at)

    def _commit(
        self,
        destination: Destination,
        name: str,
        content: dict[str, Any],
        records: dict[Path, Record],
        arrays: Arrays,
        shards: Path | None,
        digests: dict[str, str] | None = None,
    ) -> None:
        folder, arrays, encoded = destination.store.folder.resolve(), dict(arrays), {}
        for other, record in records.items():
            # The paths are relative, so that a run can be moved.
            path = Path(os.path.relpath(other, folder)).as_posix()
            fields = _codec.encode(vars(dataclasses.replace(record, files=[])), "record")
            encoded[path] = {
                **fields,
                "files": _codec.encode(record.files, f"files/{path}", arrays),
            }
        content = {**content, "series": encoded}
        pieces = destination.pieces_for_next_state()
        _format.write_state(folder / name, content, arrays, pieces, shards, digests)

    def _lock(self, destinations: Iterable[Destination]) -> None:
        for store in (each.store for each in destinations):
            if store.folder not in self._locks:
                self._locks[store.folder] = store.lock()


def _records(state: State) -> dict[Path, Record]:
    return {
        (state.path.parent / relative).resolve(): Record(**fields)
        for relative, fields in state.records(with_files=True).items()
    }
