"""The temporary folder in which a process keeps its mirrors."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage._lock import Lock, is_taken

_PREFIX, _LOCK = "kerasx-mirror-", "in-use"


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_own_folder(os.getpid())))


@functools.cache
def _own_folder(process: int) -> Path:
    """Makes this process's scratch folder, and deletes those of killed processes.

    Their folders may hold many gigabytes.
    """
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(CheckpointError, OSError):
            if is_taken(lock):
                continue
            if (taken := Lock(lock)).is_held:
                shutil.rmtree(lock.parent)
            taken.release()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    # The lock gets its name once it is held, so that no other process finds it free.
    Lock(folder / "lock")
    (folder / "lock").rename(folder / _LOCK)
    atexit.register(_delete, folder, process)
    return folder


def _delete(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
