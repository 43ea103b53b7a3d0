"""What grows with a run is cut into pieces, and a state links to those that are written already."""

import collections
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

FOLDER = "pieces"
_SMALLEST = 4096


def cut(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields pieces from the start of a flat array. Less than the smallest piece is left over.

    Their sizes are the binary digits of its size: so there are few, and most stay as they are.
    """
    start, units = 0, values.nbytes // _SMALLEST
    for digit in reversed(range(units.bit_length())):
        if units >> digit & 1:
            count = (_SMALLEST << digit) // values.itemsize
            yield values[start : start + count]
            start += count


class Pieces:
    """Writes the pieces of one store. Each has two copies, which the states take in turn.

    So the two newest states have no file in common, and damage to one leaves the other.
    """

    def __init__(self) -> None:
        self._earlier: collections.deque[Path] = collections.deque(maxlen=2)

    def put(self, piece: np.ndarray, staged: Path) -> str:
        """Returns the piece's path within the state."""
        name = f"{FOLDER}/{hashlib.sha256(piece.data).hexdigest()[:32]}.bin"
        path = staged / name
        path.parent.mkdir(exist_ok=True)
        if not (path.exists() or self._link(name, path)):
            path.write_bytes(piece.data)
        return name

    def note_committed(self, state: Path) -> None:
        self._earlier.append(state)

    def _link(self, name: str, path: Path) -> bool:
        kept = [state for state in self._earlier if state.exists()]
        # If the state before the last is gone, the store keeps only one, and has no fall-back.
        if len(self._earlier) < 2 or not kept:
            return False
        try:
            os.link(kept[0] / name, path)
        except OSError:  # The piece is new, or the file system has no links.
            return False
        return True
