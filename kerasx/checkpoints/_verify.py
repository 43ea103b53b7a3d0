"""Tests all that a store has checksums for."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from kerasx.checkpoints._saved_run import root_of
from kerasx.checkpoints._storage import _checksums, _seam
from kerasx.checkpoints._storage._format import DamagedError, State
from kerasx.checkpoints._storage._store import Store


def faults_in(store: Store) -> Iterator[str]:
    """Each names a damaged file. What a running job prunes meanwhile is no fault."""
    try:
        store.origin()
    except DamagedError as damage:
        yield str(damage)
    keras_files: list[str] = []
    for path in store.states():
        faults = []
        with contextlib.suppress(FileNotFoundError):
            try:
                state = State.open(path)
                _seam.fetch(path)
                found = (_checksums.first_fault({n: s}) for n, s in state.checksums().items())
                if not (faults := list(filter(None, found))):
                    keras_files = state.records(with_files=True)["."]["files"]
            except DamagedError as damage:
                faults = [str(damage)]
        yield from faults if path.exists() else ()
    depth = max((file.count("/") for file in keras_files), default=None)
    if depth is not None:
        _seam.storage_of(store.folder).refresh(root_of(store), depth)
    paths = (root_of(store) / file for file in keras_files)
    yield from (f"{path} is damaged" for path in paths if not _is_sound(path))


def _is_sound(keras_file: Path) -> bool:
    """A `.keras` file has checksums of its own. Of an `.h5` file, only the structure is known."""
    _seam.fetch(keras_file)
    try:
        if keras_file.suffix == ".keras":
            with zipfile.ZipFile(keras_file) as archive:
                return archive.testzip() is None
        with h5py.File(keras_file, "r", locking=False) as file:
            file.visit(lambda name: None)
    except FileNotFoundError:
        pass  # Users may take a Keras file away, and the run doesn't need it.
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return False
    return True
