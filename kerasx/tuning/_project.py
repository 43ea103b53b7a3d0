"""A search's folder, which may be in a bucket."""

import contextlib
import json
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from keras_tuner.errors import FatalValueError

from kerasx._storage import _commit, _paths, _writable_store
from kerasx._storage._disk import Limits
from kerasx._storage._errors import CheckpointError
from kerasx._storage._lock import LOCK
from kerasx._storage._paths import AnyPath
from kerasx._storage._remote import _scratch
from kerasx._storage._work_folder import WorkFolder

# This file of a trial has what it printed in a worker.
OUTPUT = "output.txt"


class Project:
    """keras-tuner works in a local folder. With a bucket, its files are sent from there."""

    def __init__(self, directory: AnyPath, limits: Limits) -> None:
        self.work, self.limits = WorkFolder(directory), limits
        self.storage, self.is_remote = _paths.storage_of(directory), self.work.is_temporary
        self._is_claimed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker has a connection and a local folder of its own."""
        directory = self.work.stored
        return _opened, (str(directory), _paths.options_of(directory), self.limits)

    def stored(self, local: str | Path) -> AnyPath:
        return self.work.stored_as(Path(local).absolute())

    def fetch_records(self, project_dir: Path) -> None:
        """keras-tuner reads these itself. A trial's other files come when it is asked for."""
        for pattern in ("*.json", "trial_*/trial.json") if self.is_remote else ():
            self.work.fill(self.stored(project_dir).glob(pattern))

    def fetch_trial(self, trial_dir: str, but: Collection[str]) -> None:
        if self.is_remote:
            self.work.fill(_files_below(self.stored(trial_dir), but))

    def take_back(self, trial_dir: Path) -> None:
        """Follows a worker's turn in a trial's folder."""
        self.storage.forget(folder := self.stored(trial_dir))
        self.storage.delete([folder / LOCK], folder)
        if (output := trial_dir / OUTPUT).is_file() and not output.stat().st_size:
            output.unlink()
            self.storage.delete([folder / OUTPUT], folder)
        for each in set(_files_below(trial_dir)) - {output, trial_dir / "trial.json"}:
            self.work.drop(Path(str(each)))

    def empty(self, project_dir: Path) -> None:
        """Does in the bucket what keras-tuner's `overwrite=True` does to a folder."""
        with self.claimed(project_dir):
            folder = self.stored(project_dir)
            # The records go first, so that a kill leaves no search with half of its trials.
            files = sorted(_files_below(folder), key=lambda each: each.name != "oracle.json")
            self.storage.delete((each for each in files if each != folder / LOCK), folder)

    def write_json(self, path: Path, content: Any) -> None:
        """The records refer to each other, so each is in the bucket before the next is written."""
        with self.failing_the_search():
            with _commit.committing(path) as staged:
                staged.write_text(json.dumps(content), encoding="utf-8")
            if self._is_claimed:
                self.work.send_others(but=[path])
                self.work.send(path)
                self.storage.wait()

    @contextlib.contextmanager
    def claimed(self, project_dir: str | Path) -> Iterator[None]:
        claim = self.storage.claim(self.stored(project_dir), self.limits)
        try:
            self._is_claimed = True
            _writable_store.delete_leftovers(claim.leftovers)
            yield
            self.work.send_others()
            self.storage.wait()
        except BaseException:
            stopped_at = time.monotonic()
            with contextlib.suppress(CheckpointError):
                self.storage.wait(lambda: stopped_at)
            raise
        finally:
            self._is_claimed = False
            claim.release()

    @contextlib.contextmanager
    def failing_the_search(self) -> Iterator[None]:
        """keras-tuner would take a failure of the storage for a failed trial, and go on."""
        try:
            yield
        except (CheckpointError, OSError) as error:
            if isinstance(error, OSError) and not _scratch.is_named_in(str(error)):
                raise
            raise FatalValueError(error) from error


def _files_below(folder: AnyPath, but: Collection[str] = ()) -> Iterator[AnyPath]:
    for path in (each for each in folder.glob("*") if each.name not in but):
        yield from [path] if path.is_file() else _files_below(path, but)


def _opened(directory: str, storage_options: _paths.Options, limits: Limits) -> Project:
    return Project(_paths.to_path("directory", directory, storage_options), limits)
