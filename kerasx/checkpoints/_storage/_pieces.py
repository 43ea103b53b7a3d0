"""What states have in common goes in pieces, and a state links to those that are written already.

That is the start of whatever grows with a run, and the weights that don't change.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from kerasx.checkpoints._storage import _checksums
from kerasx.checkpoints._storage._checksums import Checksums

FOLDER = "pieces"
# In a bucket, and in a copy of one, the pieces lie in these folders beside the states.
POOLS = (f"{FOLDER}-a", f"{FOLDER}-b")
SMALLEST = 4096
# An unchanged array of this size gets a piece of its own. Smaller ones share one.
WORTH_A_FILE = 64 << 10


def digest(values: np.ndarray) -> str:
    hashed = xxhash.xxh3_128(f"{values.dtype.str}{values.shape}".encode())
    hashed.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def cut(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields pieces from the start of a flat array. Less than the smallest piece is left over.

    Their sizes are the binary digits of its size: so there are few, and most stay as they are.
    """
    start, units = 0, values.nbytes // SMALLEST
    for digit in reversed(range(units.bit_length())):
        if units >> digit & 1:
            count = (SMALLEST << digit) // values.itemsize
            yield values[start : start + count]
            start += count


class Pieces:
    """Writes the pieces of one store. Each has two copies, which the states take in turn.

    So the two newest states have no file in common, and damage to one leaves the other.
    """

    def __init__(self) -> None:
        self.written: dict[str, Checksums] = {}
        self._sources: Sequence[tuple[Path, dict[str, Checksums]]] = []
        self._fall_back: Path | None = None
        # This set has the inodes and times of the files that are known to be sound.
        self._sound: set[tuple[int, int]] = set()

    def begin(self, sources: Sequence[tuple[Path, dict[str, Checksums]]], shares: bool) -> None:
        """Starts a state. `sources` has the last states; `shares` allows links to the newest."""
        self.written, self._sources = {}, sources
        self._fall_back = sources[-1][0] if sources and not shares else None

    def put(self, name: str, staged: Path, write: Callable[[Path], object]) -> str:
        """Adds a piece, and returns its path in the state. `name` must identify the contents."""
        name = f"{FOLDER}/{name}"
        if name not in self.written:
            (path := staged / name).parent.mkdir(exist_ok=True)
            if not (checksums := self._link(name, path)):
                write(path)
            self.written[name] = checksums or _checksums.of(path)
            self._sound.add(_identity(path))
        return name

    def _link(self, name: str, path: Path) -> Checksums | None:
        for state, files in self._sources:
            # A source may be gone, and a file system may have no links.
            with contextlib.suppress(OSError):
                if name in files and self._may_share(state / name, name, files[name]):
                    os.link(state / name, path)
                    return files[name]
        return None

    def _may_share(self, source: Path, name: str, checksums: Checksums) -> bool:
        other = self._fall_back and self._fall_back / name
        if other and other.exists() and other.samefile(source):
            return False
        return _identity(source) in self._sound or not _checksums.first_fault({source: checksums})


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
