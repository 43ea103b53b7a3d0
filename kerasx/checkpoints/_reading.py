"""Lets the functions that read a run take a URL as well as a path."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kerasx.checkpoints._checkpoint import Checkpoint
from kerasx.checkpoints._filepath import KERAS_SUFFIXES, Filepath, PathLike
from kerasx.checkpoints._storage import _store
from kerasx.checkpoints._storage._remote._mirror import ChangedError
from kerasx.checkpoints._storage._seam import LOCAL, storage_of
from kerasx.checkpoints._storage._urls import Options, to_local
from kerasx.checkpoints._storage._writer import Writer

T = TypeVar("T")

_ATTEMPTS = 10


def read(
    reader: Callable[[str], T], path: PathLike, storage_options: Options, may_be_file: bool = False
) -> T:
    """Calls `reader` with a local path, and again if a running job prunes what it is reading."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a path. Received: path={path!r}")
    Writer.settle()
    local = to_local("path", os.fspath(path), storage_options)

    def attempt() -> T:
        if (storage := storage_of(Path(local))) is LOCAL:
            return reader(local)
        found, is_stale = storage.for_reading(Path(local), Filepath(local).store_folder)
        if is_stale:
            _refresh(found, may_be_file)
        return reader(str(found))

    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):
            return attempt()
    return attempt()


def for_users(checkpoint: Checkpoint) -> Checkpoint:
    name = storage_of(checkpoint.path).name_of(checkpoint.path)
    return dataclasses.replace(checkpoint, path=name)  # type: ignore[arg-type]


def _refresh(path: Path, may_be_file: bool) -> None:
    storage = storage_of(path)
    if path.name.endswith(KERAS_SUFFIXES):
        return Filepath(path).refresh()
    if not _store.is_state_name(path.name):
        storage.refresh(path, depth=1)
    if _store.is_state_name(path.name) or (may_be_file and not path.is_dir()):
        storage.refresh(path.parent)
