"""A search's folder, which may be in a bucket."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from keras_tuner.errors import FatalValueError

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage._lock import Lock
from kerasx.checkpoints._storage._seam import LOCAL, Limits, storage_of
from kerasx.checkpoints._storage._store import LOCK


class Project:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder, self.limits = folder.absolute(), limits
        self.storage = storage_of(self.folder)

    @property
    def is_remote(self) -> bool:
        return self.storage is not LOCAL

    def refresh(self) -> None:
        """keras-tuner reads the records itself. Weights and states are fetched when needed."""
        self.storage.refresh(self.folder, depth=math.inf)
        if self.is_remote:
            self.storage.fetch(*self.folder.rglob("*.json"))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            exits.callback(Lock(self.folder / LOCK).release)
            exits.callback(self.storage.claim(self.folder, self.folder, self.limits))
            try:
                yield
            except BaseException:
                stopped_at = time.monotonic()
                with contextlib.suppress(CheckpointError):
                    self.storage.wait(lambda: stopped_at)
                raise
            self.storage.wait()

    def make_last(self) -> None:
        try:
            self.storage.wait()
        except CheckpointError as error:
            # keras-tuner would take any other error for a failed trial.
            raise FatalValueError(error) from error
