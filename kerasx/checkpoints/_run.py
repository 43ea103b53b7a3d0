"""The stores of one `fit`: locks them, and commits each state to those that are due."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _processes
from kerasx.checkpoints import _rewind, _start
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._destination import Destination, Sealed
from kerasx.checkpoints._start import Start
from kerasx.checkpoints._state import _model_state, _sharded
from kerasx.checkpoints._storage import _codec, _commit, _format, _paths, _pieces, _store
from kerasx.checkpoints._storage._codec import Arrays
from kerasx.checkpoints._storage._copies import Copies
from kerasx.checkpoints._storage._disk import DISK, StoppedAt, Storage
from kerasx.checkpoints._storage._format import State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._record import Record
from kerasx.checkpoints._storage._remote import _scratch
from kerasx.checkpoints._storage._writer import Writer


class Run:
    """Saves a run to all its destinations.

    Every state holds the records of all the destinations, so any one store can resume them.
    """

    def __init__(self, destinations: Sequence[Destination], model: keras.Model) -> None:
        self.destinations, self._model = destinations, model
        self._writer, self._copies = Writer(), Copies()
        self._last_file: concurrent.futures.Future[None] | None = None
        self._saved: dict[AnyPath, str] = {}
        self._non_finite: list[str] = []
        self._has_warned_of_non_finite = False

    @property
    def storage(self) -> Storage:
        return self.destinations[0].filepath.storage

    # Starting

    def check_storage(self) -> None:
        if any(each.filepath.storage is not self.storage for each in self.destinations):
            raise CheckpointError(
                "The checkpoints of one `fit` resume together, so they must all be local, or all "
                "be in one bucket with the same `storage_options`. Received: "
                f"{[each.filepath.text for each in self.destinations]}"
            )

    def lock_existing(self) -> None:
        """A bucket is claimed only after all the checks, since that ends any other writer."""
        for each in self.destinations:
            if each.store.exists() and self.storage is DISK:
                each.store.claim(each.limits)

    def read_records(self, start: Start, state: State | None) -> None:
        """Gives each destination its record from `state`, or else its own newest record."""
        records = _records(state) if state else {}
        for each in self.destinations:
            each.writer.phase, each.writer.await_saves = start.phase, self._writer.wait
            if record := records.get(each.store.folder.resolve()):
                each.adopt(record)
            elif each.resume != "overwrite" and (newest := each.store.newest_record(start.phase)):
                path, record = newest
                is_own_phase = _store.age_of(path).phase == start.phase
                each.adopt(record) if is_own_phase else each.follow(record, path.name)

    def claim_folders(self, start: Start, state: State | None, is_live: bool) -> None:
        """Takes the folders for this run. It is the first change on disk, after all the checks.

        `is_live` says that this process has just saved the state itself.
        """
        if _processes.is_chief():
            self._clear_folders(start, state)
            for each in self.destinations:
                if each.filepath.has_keras_files and (state or not start.has_later_phases):
                    self._set_keras_files(each, start, is_resumed=bool(state) and not is_live)
            self.storage.wait()
        _processes.wait_for_all()
        for each in self.destinations:
            each.store.hide_phases_after(start.phase if start.has_later_phases else None)
            if state and _store.is_state(each.store.folder / state.path.name):
                self._saved[each.store.folder] = state.path.name

    def _clear_folders(self, start: Start, state: State | None) -> None:
        for each in self.destinations:
            each.store.claim(each.limits)
        for each in self.destinations:
            if isinstance(each.store.folder, Path):
                _commit.clear_leftovers(each.store.folder)
            _rewind.finish(each.store, [other.store for other in self.destinations])
            each.settle_earlier_overwrite()
            if each.resume == "overwrite":
                each.begin_to_overwrite(start.run)
            else:
                _start.keep_foreign_file(each)
            if each.filepath.has_keras_files:
                each.files.begin()
        if state is None or start.has_later_phases:
            return
        name, records = state.path.name, _records(state)
        for each in self.destinations:
            each.store.set_aside_after(name)
            record = records.get(each.store.folder.resolve())
            if record and record.was_due and not _store.is_state(each.store.folder / name):
                # A kill came between two stores' commits.
                sharded, stored = state.content.get("sharded", ()), state.read_arrays()
                arrays = {key: np.asarray(stored[key]) for key in stored if key not in sharded}
                shards = _paths.fetch(state.file(_format.ARRAYS)).with_name(_format.SHARDED)
                self._commit(
                    each, name, state.content, records, arrays, shards if sharded else None
                )

    @staticmethod
    def _set_keras_files(destination: Destination, start: Start, is_resumed: bool) -> None:
        """Makes the Keras files those of the record that this `fit` goes on from."""
        store, files, record = destination.store, destination.files, destination.record
        if not is_resumed:
            # Whatever the script has done to the files since its last `fit` stands, as in Keras.
            best = {name: record.files[name] for name in record.files.keys() & {record.best_file}}
            told = files.set_to(dataclasses.replace(record, files=best), [], [], spares_own=True)
        else:
            paths = store.states()
            ends = [
                each
                for _, each in store.records({_store.age_of(n).phase: n for n in paths}.values())
            ]
            # A kill may have come before the last save's outdated files were deleted.
            before = [
                each for _, each in store.records(paths[-2:-1] if destination.max_to_keep else [])
            ]
            told = files.set_to(record, [*ends, *before], ends, spares_own=False)
            if not start.has_later_phases:
                files.release(
                    n
                    for n in record.files.items()
                    if _store.age_of(n[1].state).phase == start.phase
                )
        for line in told:
            _keras.print_message(line)

    def write_lost_best_files(self) -> None:
        """Writes by way of the model what has no recipe, as in formats 1 to 3. Or else it warns."""
        for each in self.destinations:
            if (name := each.record.best_file) and name in each.files.lost:
                if not (fault := each.files.fault(name, each.record)):
                    continue
                if _processes.count() > 1 or not self._write_from_best_state(each, name):
                    warn(
                        f"{each.filepath.root / name} is {fault}, and its state is gone or "
                        "damaged. It stays so until the run has a new best."
                    )

    def _write_from_best_state(self, destination: Destination, name: str) -> bool:
        path = destination.store.folder / (destination.record.best_state or "")
        if not _store.is_state(path) or _store.age_of(path).phase != destination.writer.phase:
            return False
        try:
            (state := State.open(path)).verify()
            _model_state.restore(
                self._model, state.content["model"], state.read_arrays(), True, False
            )
        except CheckpointError:
            return False
        destination.writer.replace(self._model, name, destination.weights_only)
        return True

    def keep_keras_files(self) -> None:
        """Keeps the files that those for the rest of a stopped epoch may replace."""
        self.wait()
        for each in self.destinations if _processes.is_chief() else ():
            for name in each.record.best_and_newest_file:
                version = each.record.files[name]
                if not each.files.state_with_recipe(version):
                    each.files.keep(name, version, lasting_states=())

    # Saving

    def save(
        self, name: str, capture: Callable[[Arrays], dict[str, Any]], everywhere: bool = False
    ) -> bool:
        """Saves to the destinations that are due, or to all that don't have this state yet.

        Returns whether there was any.
        """
        # A run that overwrites another takes its place in all the stores with its first save.
        is_first = not self._saved and any(each.is_due for each in self.destinations)
        everywhere |= is_first and self.destinations[0].resume == "overwrite"
        for each in self.destinations:
            has_it = self._saved.get(each.store.folder) == name
            each.is_due = (each.is_due or everywhere) and not has_it
        if not (due := [each for each in self.destinations if each.is_due]):
            return False
        self._await_writer()
        arrays: Arrays = {}
        content = capture(arrays)
        for each in self.destinations:
            each.writer.follow_callbacks(each.record)
        sealed = [each.seal(name) for each in self.destinations]
        self._saved.update({each.store.folder: name for each in due})
        sharded = {key: arrays.pop(key) for key in list(arrays) if _sharded.is_sharded(arrays[key])}
        if place := _model_state.non_finite(content["model"], sharded):
            self._non_finite.append(place)
            self.start_keras_files()
            self._writer.start(functools.partial(self._send_keras_files, sealed))
            self._writer.start(self.storage.start_sending)
            return True
        shards = _shards_folder(due[0].store.folder, name) if sharded else None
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
                return self._send_keras_files(sealed)
            pairs, arrays = list(zip(self.destinations, sealed, strict=True)), dict(copies)
            content["keras_files"] = {}
            for each, own in pairs:
                content["keras_files"] |= each.writer.add_recipes(own.new_files, arrays)
            records = {each.store.folder.resolve(): own.record for each, own in pairs}
            for each in due:
                self._commit(each, name, content, records, arrays, shards, digests)
            self._send_keras_files(sealed)
            for each, own in pairs:
                if own.record.was_due:
                    each.prune(own)

        self._writer.start(write)
        self._writer.start(self.storage.start_sending)
        if shards:
            self._writer.start(functools.partial(_commit.remove, shards))
        if not all(each.background for each in due):
            self.wait()
        return True

    def _send_keras_files(self, sealed: Sequence[Sealed]) -> None:
        for each, own in zip(self.destinations, sealed, strict=True):
            each.writer.send(own.new_files, own.record)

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
        if any(each.writer.unwritten for each in self.destinations):
            self._await_writer()
            arrays: Arrays = {}
            model = _model_state.capture(self._model, arrays)
            whole = {key: each for key, each in arrays.items() if not _sharded.is_sharded(each)}
            self._start_keras_files(self._copy(model, whole)[0])

    def _start_keras_files(self, copies: Arrays) -> None:
        for each in self.destinations:
            if write := each.writer.unwritten:
                each.writer.unwritten = None
                self._last_file = self._writer.start(functools.partial(write, copies))

    def is_writing_keras_files(self) -> bool:
        is_under_way = bool(self._last_file and not self._last_file.done())
        return is_under_way or any(each.writer.unwritten for each in self.destinations)

    def finish_keras_files(self) -> None:
        self.start_keras_files()
        if self._last_file:
            self._last_file.result()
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
        if self._non_finite and not self._has_warned_of_non_finite:
            self._has_warned_of_non_finite = True
            warn(
                f"The weights at {self._non_finite[0]} are no longer finite, so the state is not "
                "being saved. The last finite one is kept, and a restart goes on from it."
            )

    def finish(self, stopped_at: StoppedAt) -> None:
        """Waits until all that the `fit` has written is safe."""
        self.wait()
        for each in self.destinations if _processes.is_chief() else ():
            each.writer.follow_callbacks(each.record)
            each.writer.send(each.writer.take_new_files(), each.record)
            each.finish_overwriting(each.record)
        self.storage.wait(stopped_at)

    def close(self, stopped_at: float) -> None:
        """Releases the folders. Even after an error, what is saved gets time to reach a bucket."""
        with contextlib.ExitStack() as claims, contextlib.suppress(CheckpointError):
            self._writer.close()
            for each in self.destinations:
                claims.callback(each.store.release)
                each.writer.await_saves = lambda: None
            self.storage.wait(lambda: stopped_at)

    def _commit(
        self,
        destination: Destination,
        name: str,
        content: dict[str, Any],
        records: dict[AnyPath, Record],
        arrays: Arrays,
        shards: Path | None,
        digests: dict[str, str] | None = None,
    ) -> None:
        folder, arrays = destination.store.folder.resolve(), dict(arrays)
        ways = {_paths.relative(other, folder): record for other, record in records.items()}
        content = {**content, "series": {way: n.encode(way, arrays) for way, n in ways.items()}}
        # A store that keeps one state can share pieces, as it has no fall-back state to protect.
        destination.store.add(name, content, arrays, shards, digests, destination.max_to_keep == 1)


def _shards_folder(store: AnyPath, name: str) -> Path:
    """A temporary path that all the processes of a run arrive at. With a bucket there is one."""
    return _commit.shared_staging(
        store if isinstance(store, Path) else _scratch.folder("staged"), name
    )


def _records(state: State) -> dict[AnyPath, Record]:
    return {folder.resolve(): each for folder, each in state.records(with_files=True).items()}
