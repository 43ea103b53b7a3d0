"""All that one `filepath` holds: its Keras files, its states, and which of them are the best."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._keras_file_writer import KerasFileWriter, NewFiles
from kerasx.checkpoints._recorded_files import RecordedFiles
from kerasx.checkpoints._schedule import Schedule
from kerasx.checkpoints._storage._disk import Limits
from kerasx.checkpoints._storage._record import FileVersion, Record
from kerasx.checkpoints._storage._store import age_of
from kerasx.checkpoints._storage._writable_store import WritableStore

_STATES_KEPT = 2


def to_keep(names: list[str], newest: int | None, best: str | None) -> list[str]:
    """Returns the names to keep: the `newest` ones and the best. It deletes nothing."""
    if newest is None:
        return names
    return [name for name in names[:-newest] if name == best] + names[-newest:]


class Sealed(NamedTuple):
    """A record as a state has it, the files that it is the first to list, and those it drops."""

    record: Record
    new_files: NewFiles
    outdated_files: dict[str, FileVersion]


@dataclasses.dataclass
class Destination:
    filepath: Filepath
    schedule: Schedule
    record: Record
    resume: bool | str
    save_best_only: bool
    weights_only: bool
    max_to_keep: int | None
    background: bool
    verbose: int
    threshold: float | None
    limits: Limits = dataclasses.field(default_factory=Limits)
    # This is a subclass's own way to compare a value with the best so far.
    is_improvement: Callable[[float, float | None], Any] | None = None
    is_due: bool = False
    # This says whether a run that is to be overwritten is still the one that counts.
    has_yet_to_overwrite: bool = False
    _best_is_unsaved: bool = False
    _overwritten_files: list[tuple[str, FileVersion]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.store = WritableStore(self.filepath.store_folder)
        self.files = RecordedFiles(self.store, self.filepath.root)
        self.writer = KerasFileWriter(self.store, self.files)

    def follow(self, saved: Record, state: str) -> None:
        """Begins a phase after the one that ended with this record and this state."""
        own, ends = self.record, filter(None, [saved.best_state, state])
        own.files, own.earlier_states = (
            saved.files,
            [*dict.fromkeys([*saved.earlier_states, *ends])],
        )
        own.other_files = saved.other_files
        # After a stop within an epoch, Keras has still ended that epoch, and its files are newer.
        for name, version in self.files.last_written():
            is_newer = version.state == state and version != own.files.get(name)
            if is_newer and self.files.checksum_of(self.filepath.root / name) == version.checksum:
                own.files.pop(name, None)
                own.files[name] = version
        own.metadata = saved.metadata if own.metadata is None else own.metadata
        # A callback that is used again still has its best to beat, as it does in Keras.
        if own.best is not None and (own.monitor, own.best) == (saved.monitor, saved.best):
            own.mode, own.best_state, own.best_file = saved.mode, saved.best_state, saved.best_file

    def adopt(self, saved: Record) -> None:
        """Goes on from a saved record, unless its best is by another measure."""
        self.schedule.batches_since_save = saved.batches_since_save
        own = self.record
        own.files, own.earlier_states = saved.files, saved.earlier_states
        own.other_files, own.best = saved.other_files, self.threshold
        if own.metadata is None:
            own.metadata = saved.metadata
        elif changes := _changes("metadata", saved.metadata, own.metadata):
            warn(f"The run's metadata has changed: {'; '.join(changes)}.")
        if own.monitor == saved.first_monitor:
            own.switch_to(saved.monitor)
        if own.monitor != saved.monitor or len({own.mode, saved.mode} - {None}) > 1:
            warn(
                f"{self.filepath.text} kept the best by {saved.monitor} ({saved.mode}). By "
                f"{own.monitor} ({own.mode or 'auto'}), the search for the best starts anew."
            )
        elif saved.best_state or saved.best_file:
            own.mode = saved.mode
            own.best_state, own.best_file = saved.best_state, saved.best_file
            if saved.best is not None and self.is_better(saved.best):
                own.best = saved.best

    def judge(
        self, model: keras.Model, epoch: int, logs: dict[str, Any], path: Path | None
    ) -> bool:
        """Notes a new best, and says whether Keras's file is to be written at `path`."""
        value = self.monitored(model, logs)
        improved = value is not None and self.is_better(value)
        wanted = improved or not self.save_best_only
        if value is None and not wanted:
            wanted = not (path and self._may_hold_best(path))
        if self.verbose:
            self._announce(epoch, value, improved, wanted, path)
        if improved:
            self.note_best(value, self.writer.name_of(path) if path else None)
        elif wanted and path and self.writer.name_of(path) == self.record.best_file:
            self.record.best_file = None
        return wanted

    def note_best(self, value: float | None, file: str | None = None) -> None:
        self.record.best, self.record.best_file = value, file
        self._best_is_unsaved = self.is_due = True

    def seal(self, state_name: str) -> Sealed:
        """Returns the record that goes into a state, with what there is to do around that."""
        record = self.record
        if self._best_is_unsaved:
            record.best_state, self._best_is_unsaved = state_name, False
        kept = set(to_keep(list(record.files), self.max_to_keep, record.best_file))
        outdated = [name for name in record.files if name not in kept] if self.is_due else []
        outdated_files = {name: record.files.pop(name) for name in outdated}
        copy = dataclasses.replace(
            record,
            files=dict(record.files),
            batches_since_save=self.schedule.batches_since_save,
            was_due=self.is_due,
        )
        if self.is_due:
            self.schedule.restart_timer()
        self.is_due = False
        return Sealed(copy, self.writer.take_new_files(state_name), outdated_files)

    def prune(self, sealed: Sealed) -> None:
        """Deletes what a new state has outdated: the files first, since states list them."""
        record, states = sealed.record, self.store.states()
        for name, version in sealed.outdated_files.items():
            self.writer.keep_if_of_earlier_phase(name, version, record)
        self.files.delete(sealed.outdated_files)
        names = [path.name for path in states if age_of(path).phase == age_of(states[-1]).phase]
        kept = to_keep(names, self.max_to_keep or _STATES_KEPT, record.best_state)
        self.store.keep_only([*record.earlier_states, *kept])
        self.store.postpone_all_but([*record.earlier_states, record.best_state, names[-1]])
        self.has_yet_to_overwrite = False
        if record.files or not self.filepath.has_keras_files:
            self.finish_overwriting(record)

    def begin_to_overwrite(self, run: str) -> None:
        """Nothing is deleted until the new run has saved something in its place."""
        self.store.begin_to_replace(run)
        self._note_overwritten_files()
        self.has_yet_to_overwrite = True

    def settle_earlier_overwrite(self) -> None:
        """Finishes an overwrite that a kill has cut short, or calls it off if it saved nothing."""
        if self.store.notes.get("replacing"):
            if self.store.states() != self.store.all_states():
                self._note_overwritten_files()
                newest = self.store.newest_record()
                self.finish_overwriting(newest[1] if newest else self.record)
            self.store.note(replacing=None)

    def _note_overwritten_files(self) -> None:
        records = self.store.records(self.store.replaced_states())
        self._overwritten_files = [each for _, record in records for each in record.files.items()]

    def finish_overwriting(self, record: Record) -> None:
        if not self.has_yet_to_overwrite:
            old, self._overwritten_files = self._overwritten_files, []
            self.files.delete({name for name, _ in old} - record.files.keys())
            self.files.release(old)
            self.store.remove(self.store.replaced_states())

    def erase(self) -> None:
        """Deletes a run's states at once, and the Keras files that they record."""
        if self.store.exists():
            self.store.claim(self.limits)
            self.begin_to_overwrite(run="")
            self.has_yet_to_overwrite = False
            self.finish_overwriting(self.record)

    def _may_hold_best(self, path: Path) -> bool:
        file, record = self.writer.name_of(path), self.record
        if record.best is None:
            return False
        return bool(file and file == record.best_file) or (
            file not in record.files and self.writer.stored_as(path).is_file()
        )

    def monitored(self, model: keras.Model, logs: dict[str, Any]) -> float | None:
        monitor = self.record.monitor
        if not is_score(value := logs.get(monitor)):
            return None
        self.record.mode = self.record.mode or infer_mode(model, monitor)
        if self.record.mode is None and self.save_best_only:
            raise ValueError(
                'Pass `mode="min"` or `mode="max"`: it is not known which is better for this '
                f"`monitor`. Received: monitor={monitor!r}"
            )
        return float(value) if self.record.mode else None

    def is_better(self, value: float) -> bool:
        if self.is_improvement and not np.isnan(value):
            return bool(self.is_improvement(value, self.record.best))
        if self.record.best is None or np.isnan(value):
            return not np.isnan(value)
        # The values are compared in float32, as Keras compares them.
        with np.errstate(over="ignore"):
            new, best = np.float32(value), np.float32(self.record.best)
        return bool(new < best if self.record.mode == "min" else new > best)

    def _announce(
        self, epoch: int, value: float | None, improved: bool, wanted: bool, path: Path | None
    ) -> None:
        best = "None" if self.record.best is None else f"{self.record.best:.5f}"
        news = []
        if self.save_best_only and value is not None:
            change = f"improved from {best} to {value:.5f}" if improved else None
            news.append(f"{self.record.monitor} {change or f'did not improve from {best}'}")
        if wanted:
            news.append(
                f"saving model to {self.writer.stored_as(path) if path else self.filepath.root}"
            )
        if news:
            _keras.print_message(f"\nEpoch {epoch}: {', '.join(news)}")


def _changes(name: str, old: Any, new: Any) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = {**old, **new}
        return [c for k in keys for c in _changes(f"{name}[{k!r}]", old.get(k), new.get(k))]
    return [] if old == new else [f"{name} was {old!r} and is now {new!r}"]


def is_score(value: Any) -> TypeGuard[float]:
    return not (value is None or np.ndim(value) > 0 or isinstance(value, str | dict))


def infer_mode(model: keras.Model, monitor: str) -> str | None:
    if re.fullmatch(r".*(recall_at_\d+|map_at_r|r_precision)", monitor):
        return "max"
    return _keras.infer_mode(model, monitor) or ("min" if monitor.endswith("loss") else None)
