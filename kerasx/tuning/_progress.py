"""How far a trial has come, on the disk."""

import dataclasses
from typing import Any

import keras

from kerasx._resume._fits_so_far import by_folder
from kerasx._state._history import storable
from kerasx._storage import _codec, _format, _paths
from kerasx._storage._paths import AnyPath
from kerasx._storage._writable_store import WritableStore
from kerasx.checkpoints._runs import RunStore

FOLDER = "resume"
DATA = "data"  # In a worker, this has the datasets that a trial's executions share.
_RECORD = "progress.json"


@dataclasses.dataclass
class TrialProgress:
    """A folder in the trial's, with the results of its finished executions and their states."""

    folder: AnyPath
    attempt: int = 0
    has_begun: bool = False
    carries_state: bool = True  # A promoted trial of kerasx 0.1.0 always had its parent's state.
    best: float | None = None  # The weights in the trial's file have this value of the objective.
    results: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, trial_folder: AnyPath) -> "TrialProgress":
        folder = trial_folder / FOLDER
        if not (folder / _RECORD).is_file():
            return cls(folder)
        return cls(folder, **_codec.decode(_format.read_document(folder / _RECORD)))

    @classmethod
    def all_of(cls, trial_folder: AnyPath) -> list["TrialProgress"]:
        return list(map(cls.of, _with_folds(trial_folder)))

    @classmethod
    def delete(cls, trial_folder: AnyPath) -> None:
        for owner in _with_folds(trial_folder):
            if (folder := owner / FOLDER).is_dir():
                cls(folder)._delete_states()
                _paths.storage_of(folder).delete([folder / _RECORD], trial_folder)

    def states_of(self, execution: int) -> AnyPath:
        """The execution's folder, which has a store for each call of `fit`."""
        return self.folder / f"execution{execution}"

    def stores(self, execution: int | str = "*") -> list[RunStore]:
        folders = self.folder.glob(f"execution{execution}/fit*")
        return [RunStore(each) for each in folders if each.is_dir()]

    def begin(self, parent: "TrialProgress | None") -> None:
        self._delete_states()
        if parent:
            self.best = parent.best
            for store in parent.stores():
                copy = RunStore(self.folder / _paths.relative(store.folder, parent.folder))
                copy.index = store.index
                copy.write_index()
                for state in store.readable(store.states()):
                    copy.add_copy(state)
        self.has_begun, self.carries_state = True, parent is not None
        self._save()

    def finish_execution(self, result: Any, best: float | None, keeps_state: bool) -> None:
        stores = self.stores(len(self.results))
        self.results.append(_plain(result))
        self.best = best
        self._save()
        for store in stores:
            kept = store.states()[-1:] if keeps_state else []
            store.remove([path for path in store.all_states() if path not in kept])
            by_folder.pop(store.folder.resolve(), None)

    def drop_stores(self, stores: list[AnyPath]) -> None:
        """Their epochs may have been the best."""
        self.best = None
        self._save()
        for folder in stores:
            RunStore(folder).destroy(below=self.folder)
        _paths.storage_of(self.folder).wait()

    def _delete_states(self) -> None:
        marks = list(self.folder.glob("execution*/fit*.begun"))
        _paths.storage_of(self.folder).delete(marks, self.folder)
        for store in self.stores():
            store.destroy(below=self.folder)
        data = WritableStore(self.folder / DATA)
        data.remove(data.all_states())

    def result(self, execution: int) -> Any:
        return _revived(self.results[execution])

    def fail(self) -> None:
        """A retry starts over, with other random numbers."""
        if self.has_begun:
            TrialProgress(self.folder, self.attempt + 1)._save()

    def _save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        # A bucket gets its deletions last, but these must come before the record that follows them.
        (storage := _paths.storage_of(self.folder)).wait()
        _format.write_document(self.folder / _RECORD, _codec.encode(fields, "the trial's results"))
        storage.wait()


def _with_folds(trial_folder: AnyPath) -> list[AnyPath]:
    """Each fold has a folder like a trial's, in the trial's."""
    folds = (each for each in trial_folder.glob("fold*") if each.name[4:].isdecimal())
    return [trial_folder, *sorted(folds, key=lambda each: int(each.name[4:]))]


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
