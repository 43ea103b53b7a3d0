"""How far a trial has come, on the disk."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import keras

from kerasx.checkpoints._state._history import storable
from kerasx.checkpoints._storage import _codec, _commit, _format, _seam
from kerasx.checkpoints._storage._store import Store

_FOLDER = "resume"
_RECORD = "progress.json"


@dataclasses.dataclass
class Progress:
    """A folder in the trial's, with the results of its finished executions and their states."""

    folder: Path
    attempt: int = 0
    has_begun: bool = False
    carries_state: bool = True  # A promoted trial of kerasx 0.1.0 always had its parent's state.
    best: float | None = None  # The weights in the trial's file have this value of the objective.
    results: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, trial_folder: str) -> "Progress":
        folder = Path(trial_folder, _FOLDER).absolute()
        if not (folder / _RECORD).exists():
            return cls(folder)
        return cls(folder, **_codec.decode(_format.read_document(folder / _RECORD)))

    @staticmethod
    def delete(trial_folder: str) -> None:
        if (folder := Path(trial_folder, _FOLDER)).exists():
            _commit.remove(folder)

    def states_of(self, execution: int) -> Path:
        """The execution's folder, which has a store for each call of `fit`."""
        return self.folder / f"execution{execution}"

    def begin(self, parent: "Progress | None") -> None:
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob("execution*"):
            _commit.remove(leftover)
        if parent:
            self.best = parent.best
            _seam.fetch(parent.folder)
            for store in filter(Path.is_dir, parent.folder.glob("execution*/*")):
                shutil.copytree(store, self.folder / store.relative_to(parent.folder))
        self.has_begun, self.carries_state = True, parent is not None
        self._save()

    def finish_execution(self, result: Any, best: float | None, keeps_state: bool) -> None:
        stores = map(Store, self.states_of(len(self.results)).glob("*"))
        self.results.append(_plain(result))
        self.best = best
        self._save()
        for store in stores:
            store.keep_only(path.name for path in store.states()[-1:] if keeps_state)

    def drop_stores(self, stores: list[Path]) -> None:
        """Their epochs may have been the best."""
        self.best = None
        self._save()
        for store in stores:
            _commit.remove(store)

    def result(self, execution: int) -> Any:
        return _revived(self.results[execution])

    def fail(self) -> None:
        """A retry starts over, with other random numbers."""
        if self.has_begun:
            Progress(self.folder, self.attempt + 1)._save()

    def _save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        # A bucket gets its deletions last, but these must come before the record that follows them.
        (storage := _seam.storage_of(self.folder)).wait()
        with _commit.committing(self.folder / _RECORD) as staged:
            _format.write_document(staged, _codec.encode(fields, "the trial's results"))
        storage.wait()


def _plain(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_plain, result))
    if isinstance(result, keras.callbacks.History):
        # A `History` that a hypermodel has filled by hand has no epochs.
        return getattr(result, "epoch", []), storable(result.history)
    return result


def _revived(plain: Any) -> Any:
    if isinstance(plain, list):
        return list(map(_revived, plain))
    if not isinstance(plain, tuple):
        return plain
    history = keras.callbacks.History()
    history.epoch, history.history = plain
    return history
