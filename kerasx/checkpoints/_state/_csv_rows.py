"""The state of a `CSVLogger`."""

import csv
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import keras

from kerasx import _keras
from kerasx._model import _processes
from kerasx.checkpoints._state._attributes import Attributes


class CSVRows(Attributes):
    """Its state is its file, which it empties or appends to at each start."""

    def __init__(self, logger: keras.callbacks.CSVLogger, known: Collection[int] = ()) -> None:
        super().__init__(logger, known)
        if not _processes.is_chief():
            logger.filename = os.devnull
        self._found = self._read()  # The logger has not begun yet.

    def keep_rows_before(self, epoch: int) -> None:
        """For a run whose checkpoint lacks the log: goes on from the file as it was found."""
        header, *rows = self._found.splitlines(keepends=True) or [b""]
        separator = self._owner.sep.encode()
        first, *keys = header.strip().split(separator)
        if first != b"epoch":
            return
        while rows and not (rows[-1].endswith(b"\n") and _epoch_of(rows[-1], separator) < epoch):
            rows.pop()
        self._write(b"".join([header, *rows]), [key.decode() for key in keys])

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._read(), "keys": self._owner.keys, "own": super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state.get("own", {}))
        self._write(state["rows"], state["keys"])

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
        if not rows:
            logger.append_header = True
        if keys is not None:
            # With a writer in place, it won't write the header again.
            logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *keys], delimiter=logger.sep)


def _epoch_of(row: bytes, separator: bytes) -> float:
    cell = row.partition(separator)[0]
    return int(cell) if cell.isdigit() else float("inf")
