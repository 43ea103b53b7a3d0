"""All that one `filepath` holds: its Keras files, its states, and which of them are the best."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeGuard

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn, with_urls
from kerasx._model import _processes
from kerasx.checkpoints import _keras_file
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._keras_file import LateWriter
from kerasx.checkpoints._schedule import Schedule
from kerasx.checkpoints._storage import _commit
from kerasx.checkpoints._storage._codec import Arrays
from kerasx.checkpoints._storage._kept_files import KeptFiles
from kerasx.checkpoints._storage._pieces import Pieces
from kerasx.checkpoints._storage._seam import LOCAL, Limits
from kerasx.checkpoints._storage._store import Store, age_of, readable_states

_STATES_KEPT = 2
# A piece is looked for among this many of the newest states.
_STATES_SEARCHED = 3


@dataclasses.dataclass
class Record:
    """What a destination remembers. Files are paths below the filepath's root, oldest first."""

    monitor: str
    mode: str | None = None
    metadata: Any = None
    best: float | None = None
    best_state: str | None = None
    best_file: str | None = None
    files: list[str] = dataclasses.field(default_factory=list)
    batches_since_save: int = 0
    # This says whether the state that holds the record was also meant for this destination's store.
    was_due: bool = False
    # These are the last and the best states of the earlier phases.
    earlier_states: list[str] = dataclasses.field(default_factory=list)
    # This is the `monitor` that the `fit` began with, if a subclass has set another since.
    first_monitor: str | None = None

    def switch_to(self, monitor: str) -> None:
        if monitor != self.monitor:
            self.first_monitor, self.monitor = self.first_monitor or self.monitor, monitor


def to_keep(names: list[str], newest: int | None, best: str | None) -> list[str]:
    """Returns the names to keep: the `newest` ones and the best. It deletes nothing."""
    if newest is None:
        return names
    return [name for name in names[:-newest] if name == best] + names[-newest:]


@dataclasses.dataclass
class Destination:
    filepath: Filepath
    schedule: Schedule
    record: Record
    resume: bool | str
    save_best_only: bool
    max_to_keep: int | None
    background: bool
    verbose: int
    threshold: float | None
    limits: Limits = dataclasses.field(default_factory=Limits)
    is_due: bool = False
    # This writes a Keras file from the arrays of a state, once those have been copied.
    unwritten_file: Callable[[Arrays], None] | None = None
    _late_writer: LateWriter = dataclasses.field(default_factory=LateWriter)
    _pieces: Pieces = dataclasses.field(default_factory=Pieces)
    _best_is_unsaved: bool = False

    @property
    def store(self) -> Store:
        return Store(self.filepath.store_folder)

    @property
    def kept_files(self) -> KeptFiles:
        return KeptFiles(self.store.folder, self.filepath.root)

    def follow(self, saved: Record, state: str) -> None:
        """Begins a phase after the one that ended with this record and this state."""
        own, ends = self.record, filter(None, [saved.best_state, state])
        own.files, own.earlier_states = (
            saved.files,
            [*dict.fromkeys([*saved.earlier_states, *ends])],
        )
        own.metadata = saved.metadata if own.metadata is None else own.metadata
        # A callback that is used again still has its best to beat, as it does in Keras.
        if own.best is not None and (own.monitor, own.best) == (saved.monitor, saved.best):
            own.mode, own.best_state, own.best_file = saved.mode, saved.best_state, saved.best_file

    def adopt(self, saved: Record) -> None:
        """Goes on from a saved record, unless its best is by another measure."""
        self.schedule.batches_since_save = saved.batches_since_save
        own = self.record
        own.files, own.earlier_states = saved.files, saved.earlier_states
        own.best = self.threshold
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
            self.note_best(value, self._name_of(path) if path else None)
        elif wanted and path and self._name_of(path) == self.record.best_file:
            self.record.best_file = None
        return wanted

    def note_best(self, value: float | None, file: str | None = None) -> None:
        self.record.best, self.record.best_file = value, file
        self._best_is_unsaved = self.is_due = True

    def write_keras_file(
        self, model: keras.Model, path: Path, weights_only: bool, may_be_late: bool
    ) -> None:
        if not _processes.is_chief():
            return
        if path.is_dir():
            raise IsADirectoryError(f"`filepath` must name a file, but {path} is a folder.")
        _keras.sync_state(model)
        # A link, or a path that a subclass has chosen, may lead to another file system.
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        is_near = target.parent.stat().st_dev == self.store.folder.stat().st_dev
        workspace = self.store.folder if is_near else target.parent

        def commit(write: Callable[[Path], None]) -> None:
            with _commit.staging(path, workspace) as staged:
                write(staged)
                _commit.commit(staged, target)

        with _processes.alone():
            if write := may_be_late and self._late_writer.prepare(model, path, weights_only):
                self.unwritten_file = lambda arrays: commit(functools.partial(write, arrays))
            else:
                commit(lambda staged: _keras_file.write(model, staged, weights_only))
        if file := self._name_of(path):
            if file in self.record.files:
                self.record.files.remove(file)
            self.record.files.append(file)

    def pieces_for_next_state(self) -> Pieces:
        states = readable_states(self.store.states()[-_STATES_SEARCHED:])
        sources = [(each.path, each.content["files"]) for each in states]
        # A store that keeps one state can share pieces, as it has no fall-back state to protect.
        self._pieces.begin(sources, shares=self.max_to_keep == 1)
        return self._pieces

    def spare_disk(self) -> None:
        """Frees the disk of old Keras files, which would pile up in a bucket's local mirror."""
        if self.filepath.storage is LOCAL:
            return
        record, root = self.record, self.filepath.root
        old = [root / file for file in record.files[:-1] if file != record.best_file]
        for path in self.filepath.storage.spare_disk(old):
            record.files.remove(path.relative_to(root).as_posix())
            warn(f"Uploads are far behind the saves, so {path} is left out. Save less often.")

    def seal(self, state_name: str) -> Record:
        """The record that goes into a state."""
        if self._best_is_unsaved:
            self.record.best_state, self._best_is_unsaved = state_name, False
        sealed = dataclasses.replace(
            self.record,
            files=list(self.record.files),
            batches_since_save=self.schedule.batches_since_save,
            was_due=self.is_due,
        )
        if self.is_due:
            self.schedule.restart_timer()
        self.is_due = False
        return sealed

    def prune(self, record: Record) -> set[str]:
        """Deletes what the state with this record has outdated. Returns the deleted files."""
        states = self.store.states()
        names = [path.name for path in states if age_of(path).phase == age_of(states[-1]).phase]
        kept = to_keep(names, self.max_to_keep or _STATES_KEPT, record.best_state)
        self.store.keep_only([*record.earlier_states, *kept])
        self.kept_files.keep_only([*record.earlier_states, *kept])
        doomed = set(record.files) - set(to_keep(record.files, self.max_to_keep, record.best_file))
        self.delete_files(doomed)
        return doomed

    def delete_files(self, files: set[str]) -> None:
        for file in files:
            path = self.filepath.root / file
            if not self._name_of(path):
                continue  # Only an edited record can name such a file.
            path.unlink(missing_ok=True)
            for folder in path.parents[: len(Path(file).parts) - 1]:
                if folder.is_dir() and not (folder.is_symlink() or any(folder.iterdir())):
                    folder.rmdir()

    def _name_of(self, path: Path) -> str | None:
        """Returns a file's path below the root, or None if a subclass has put it elsewhere.

        A file that is elsewhere is never deleted.
        """
        root = self.filepath.root
        is_below = path.is_relative_to(root) and ".." not in path.parts[len(root.parts) :]
        return path.relative_to(root).as_posix() if is_below else None

    def _may_hold_best(self, path: Path) -> bool:
        file, record = self._name_of(path), self.record
        if record.best is None:
            return False
        return bool(file and file == record.best_file) or (
            file not in record.files and path.exists()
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
            news.append(f"saving model to {path or self.filepath.root}")
        if news:
            _keras.print_message(with_urls(f"\nEpoch {epoch}: {', '.join(news)}"))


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
