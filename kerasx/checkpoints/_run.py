"""A run on disk: saves its whole state to the stores of one `fit`, and restores it from them."""

import dataclasses
import functools
import os
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasx import _generators, _optimizers, _processes
from kerasx._clock import Clock, clock_of
from kerasx._messages import warn
from kerasx.checkpoints import (
    _codec,
    _commit,
    _foreign,
    _format,
    _model_state,
    _sharded,
    _start,
    _store,
    _tracking,
    _workers,
)
from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._codec import Arrays
from kerasx.checkpoints._format import State
from kerasx.checkpoints._history import History, storable
from kerasx.checkpoints._lock import Lock
from kerasx.checkpoints._series import Record, Series
from kerasx.checkpoints._writer import Writer


class Run:
    """Every state holds the records of all the series, so any one store can resume them all."""

    def __init__(self, model: keras.Model, series: Sequence[Series], tracked: Iterable[Any]):
        self.model = model
        self.clock = clock_of(model)
        self.series = series
        self.tracked = _tracking.name_all(tracked)
        self.history = History()
        self.expects_other_frozen_set = False
        self.state: State | None = None
        self.arrays: Arrays = {}
        self._adapters = {name: _tracking.adapt(item) for name, item in self.tracked.items()}
        self._id = uuid.uuid4().hex
        self._first_rates = [float(rate.numpy()) for rate in _optimizers.learning_rates(model)]
        self._locks: dict[Path, Lock] = {}
        self._writer = Writer()
        self._saved: dict[Path, str] = {}
        self._pruned: list[tuple[Series, set[str]]] = []
        self._non_finite: list[str] = []
        self._has_warned_of_non_finite = False

    # Starting

    def find_start(self) -> State | Checkpoint | None:
        def find() -> State | Checkpoint | None:
            self._lock(each for each in self.series if each.store.exists())
            return _start.find(self.series)

        Writer.settle()
        _sharded.check(self.model, [each.filepath for each in self.series])
        return _workers.chiefs_start(find)

    def resume(self, state: State, live: bool) -> None:
        """Restores the clock, the records and, unless its weights are `live`, the model."""
        self.state = state
        self._generators, self.arrays = _workers.own_part(state.content, state.read_arrays())
        if not live:
            self.restore_model()
            self._compare_rates(state.content["first_rates"])
        self._id, self._first_rates = state.content["run"], state.content["first_rates"]
        self.clock.move_to(state.clock)
        self.history = History(**_codec.decode(state.content["history"], self.arrays))
        if not self.clock.batch:
            self.history.append(self.clock.epoch - 1, state.describe().logs)
        records = _records(state)
        for series in self.series:
            own = _store.readable_states(reversed(series.store.states()))
            key = series.store.folder.resolve()
            if record := records.get(key) or next((_records(each)[key] for each in own), None):
                series.adopt(record)

    def claim_folders(self) -> None:
        """The first change on disk, made when all checks have passed."""
        if _processes.is_chief():
            self._clear_folders()
        _processes.wait_for_all()
        for series in self.series:
            if self.state and (series.store.folder / self.state.path.name).exists():
                self._saved[series.store.folder] = self.state.path.name

    def _clear_folders(self) -> None:
        self._lock(self.series)
        for series in self.series:
            _commit.clear_leftovers(series.store.folder)
            if series.resume == "overwrite":
                _start.erase(series)
            else:
                _start.keep_foreign_file(series)
        if (state := self.state) is None:
            return
        name, records = state.path.name, _records(state)
        for series in self.series:
            store = series.store
            store.set_aside_after(name)
            record = records.get(store.folder.resolve())
            if record and record.was_due and not (store.folder / name).exists():
                # A kill came between two stores' commits.
                sharded, stored = state.content.get("sharded", ()), state.read_arrays()
                arrays = {key: np.asarray(stored[key]) for key in stored if key not in sharded}
                shards = state.path / _sharded.FOLDER if sharded else None
                self._commit(series, name, state.content, records, arrays, shards)

    def write_origins(self, taken_over: Checkpoint | None) -> None:
        """Notes how the run began, and takes the CSV logs back there if it has no state yet."""
        if _processes.is_chief():
            self._write_origins(taken_over)
        for series in self.series:
            _workers.check_shared(series.store.origin_file)

    def _write_origins(self, taken_over: Checkpoint | None) -> None:
        logs = {n: a for n, a in self._adapters.items() if isinstance(a, _tracking.CSVRows)}
        for name, log in logs.items():
            if taken_over or (self.state and name not in self.state.content["tracked"]):
                log.keep_rows_before(self.clock.epoch)
        for series in self.series:
            store = series.store
            if self.state is None and series.resume is True and (origin := store.origin()):
                for name in logs.keys() & origin["logs"].keys():
                    logs[name].load_state_dict(_codec.decode(origin["logs"][name]))
            rows = {name: log.state_dict() for name, log in logs.items() if self.state is None}
            source = _foreign.to_origin(store.folder, taken_over)
            store.write_origin({**source, "logs": _codec.encode(rows, "logs")})

    def check_tracked(self) -> None:
        """Fails before training on a state that could not be saved after it."""
        self._encode_tracked({})

    def restore_model(self) -> None:
        assert self.state
        saved, is_expected = self.state.content["model"], self.expects_other_frozen_set
        _model_state.restore(self.model, saved, self.arrays, True, warn_of_frozen=not is_expected)

    def restore_tracked(self, skip: type | tuple[()] = ()) -> list[str]:
        """Also restores the global generators. Returns the names that only one side has."""
        assert self.state
        saved = self.state.content["tracked"]
        for name, adapter in self._adapters.items():
            if name in saved and not isinstance(adapter, skip):
                adapter.load_state_dict(_codec.decode(saved[name], self.arrays))
        _generators.restore(_codec.decode(self._generators, self.arrays))
        return [f"{name} (not in the checkpoint)" for name in self.tracked if name not in saved] + [
            f"{name} (no longer tracked)" for name in saved if name not in self.tracked
        ]

    # Saving

    def save(self, logs: dict[str, Any], everywhere: bool = False) -> None:
        """Saves to the series that are due, or to all that don't have this step yet."""
        name = _store.state_name(self.clock)
        for series in self.series:
            has_it = self._saved.get(series.store.folder) == name
            series.is_due = (series.is_due or everywhere) and not has_it
        due = [series for series in self.series if series.is_due]
        if not due:
            return
        self.wait()
        arrays: Arrays = {}
        content: dict[str, Any] = {
            "run": self._id,
            "clock": dataclasses.asdict(self.clock),
            "logs": _codec.encode(storable(logs), "logs"),
            "first_rates": self._first_rates,
            "model": _model_state.capture(self.model, arrays),
            "history": _codec.encode(self.history.state_dict(), "history", arrays),
            "tracked": self._encode_tracked(arrays),
            "generators": _codec.encode(_generators.capture(), "generators", arrays),
        }
        records = {series.store.folder.resolve(): series.seal(name) for series in self.series}
        self._saved.update({series.store.folder: name for series in due})
        _workers.gather_own(self.model, content, arrays)
        sharded = {key: arrays.pop(key) for key in list(arrays) if _sharded.is_sharded(arrays[key])}
        if place := _model_state.non_finite(content["model"], sharded):
            return self._non_finite.append(place)
        shards = _commit.shared_staging(due[0].store.folder, name) if sharded else None
        copies = self._writer.copy(arrays if _processes.is_chief() else {})
        if shards:
            content["sharded"] = _sharded.describe(sharded)
            self._writer.start(_sharded.start_saving(sharded, shards))
        if not _processes.is_chief():
            return
        self.commit_keras_files()

        def write() -> None:
            if place := _model_state.non_finite(content["model"], copies):
                self._non_finite.append(place)
                return
            for series in due:
                self._commit(series, name, content, records, copies, shards)
            for series in due:
                self._pruned.append((series, series.prune(records[series.store.folder.resolve()])))

        self._writer.start(write)
        if shards:
            self._writer.start(functools.partial(_commit.remove, shards))
        if not all(series.background for series in due):
            self.wait()

    def commit_keras_files(self) -> None:
        for series in self.series:
            while series.staged_files:
                self._writer.start(functools.partial(_commit.commit, *series.staged_files.pop(0)))

    def amend_logs(self, clock: Clock, logs: dict[str, Any]) -> None:
        """Replaces the logs of the state at `clock`, if there is one."""
        name, encoded = _store.state_name(clock), _codec.encode(storable(logs), "logs")
        paths = [series.store.folder / name for series in self.series]

        def write() -> None:
            for state in _store.readable_states(paths):
                state.amend(logs=encoded)

        if _processes.is_chief():
            self._writer.start(write)

    def raise_failure(self) -> None:
        self._writer.raise_failure()

    def wait(self) -> None:
        self._writer.wait()
        while self._pruned:
            series, files = self._pruned.pop()
            if files:
                series.record.files = [each for each in series.record.files if each not in files]
        if self._non_finite and not self._has_warned_of_non_finite:
            self._has_warned_of_non_finite = True
            warn(
                f"The weights at {self._non_finite[0]} are no longer finite, so the state is not "
                "being saved. The last finite one is kept, and a restart goes on from it."
            )

    def close(self) -> None:
        Writer.settle()
        while self._locks:
            self._locks.popitem()[1].release()

    def _commit(
        self,
        series: Series,
        name: str,
        content: dict[str, Any],
        records: dict[Path, Record],
        arrays: Arrays,
        shards: Path | None,
    ) -> None:
        folder = series.store.folder.resolve()
        # By relative path, so that a run can be moved.
        relative = {
            Path(os.path.relpath(other, folder)).as_posix(): vars(record)
            for other, record in records.items()
        }
        content = {**content, "series": _codec.encode(relative, "series")}
        _format.write_state(folder / name, content, arrays, shards)

    def _encode_tracked(self, arrays: Arrays) -> dict[str, Any]:
        return {
            name: _codec.encode(adapter.state_dict(), f"{name}.state_dict()", arrays)
            for name, adapter in self._adapters.items()
        }

    def _lock(self, all_series: Iterable[Series]) -> None:
        for store in (series.store for series in all_series):
            if store.folder not in self._locks:
                self._locks[store.folder] = store.lock()

    def _compare_rates(self, saved: list[float]) -> None:
        """Tells whoever edits the rate in the script that the edit has no effect."""
        now = [float(rate.numpy()) for rate in _optimizers.learning_rates(self.model)]
        if self._first_rates not in (saved, now) and not self.clock.step:
            warn(
                f"The script's learning rate is {self._first_rates}, but the run began with "
                f"{saved} and goes on with its own, now {now}. A LearningRateScheduler can set it."
            )


def _records(state: State) -> dict[Path, Record]:
    return {
        (state.path.parent / relative).resolve(): Record(**fields)
        for relative, fields in _codec.decode(state.content["series"]).items()
    }
