"""The state of a `CSVLogger`."""

import collections
import csv
import itertools
import operator
import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit._clock import clock_of
from kerasx._model import _processes
from kerasx.checkpoints._state._attributes import Attributes


class CSVRows(Attributes):
    """Saves a `CSVLogger` by its file, which the logger empties or appends to at each start."""

    def __init__(self, logger: keras.callbacks.CSVLogger, known: Collection[int] = ()) -> None:
        super().__init__(logger, known)
        if not _processes.is_chief():
            logger.filename = os.devnull
        self._found = self._read()  # The file is read now, before the logger has begun.

    def keep_rows_before(self, epoch: int) -> None:
        """Cuts the file, as it was found, back to `epoch`, for a checkpoint that lacks the log."""
        header, *rows = self._found.splitlines(keepends=True) or [b""]
        separator = self._owner.sep.encode()
        first, *keys = header.strip().split(separator)
        if first != b"epoch":
            return
        while rows and not (rows[-1].endswith(b"\n") and _epoch_of(rows[-1], separator) < epoch):
            rows.pop()
        self._write(b"".join([header, *rows]), [key.decode() for key in keys])

    def drop_rows(self, checksums: Collection[int]) -> None:
        """Forgets these rows of the file as it was found, which a rewind has set aside."""
        rows = self._found.splitlines(keepends=True)
        self._found = b"".join(row for row in rows if zlib.crc32(row) not in checksums)

    def state_dict(self) -> dict[str, Any]:
        model, own = self._owner.model, super().state_dict()
        epoch = 0 if model is None else clock_of(model).epoch
        return {"rows": self._read(), "keys": self._owner.keys, "epoch": epoch, "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state.get("own", {}))
        others = self._rows_of_others(state) if self._owner.append else b""
        self._write(state["rows"] + others, state["keys"])

    def _rows_of_others(self, state: dict[str, Any]) -> bytes:
        """The rows in the file that the state lacks, less this run's own from after the save."""
        separator = self._owner.sep.encode()
        saved, found = (rows.splitlines(keepends=True) for rows in (state["rows"], self._found))
        common = len(list(itertools.takewhile(bool, map(operator.eq, saved, found))))
        rest = collections.deque(row for row in found[common:] if row.endswith(b"\n"))
        header = rest.popleft() if not saved and rest and rest[0].startswith(b"epoch") else b""
        epoch = state.get("epoch", _epoch_of(saved[-1], separator) + 1 if saved else 0)
        while common == len(saved) and rest and _epoch_of(rest[0], separator) == epoch:
            rest.popleft()
            epoch += 1
        return header + b"".join(rest) if rest else b""

    def _read(self) -> bytes:
        name = self._owner.filename
        # A pipe or a terminal can't be read back.
        if not (_keras.file_exists(name) if _keras.is_remote(name) else Path(name).is_file()):
            return b""
        with _keras.open_file(name, "rb") as file:
            return file.read()

    def _write(self, rows: bytes, keys: list[str] | None) -> None:
        logger = self._owner
        logger.csv_file.close()
        with _keras.open_file(logger.filename, "wb") as file:
            file.write(rows)
        logger.csv_file = _keras.open_file(logger.filename, "a")
        logger.keys, logger.writer = keys, None
        # Without `append`, the logger's next `fit` empties the file and must write the header.
        logger.append_header = not (rows and logger.append)
        if rows and keys is not None:
            # The logger doesn't write the header again if it already has a writer.
            logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *keys], delimiter=logger.sep)


def _epoch_of(row: bytes, separator: bytes) -> float:
    cell = row.partition(separator)[0]
    return int(cell) if cell.isdigit() else float("inf")
