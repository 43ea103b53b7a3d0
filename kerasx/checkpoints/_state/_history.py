"""The logs of all of a run's epochs."""

import array
from collections.abc import Mapping
from typing import Any

from kerasx.checkpoints._storage import _codec
from kerasx.checkpoints._storage._format import State

_TYPECODES = {float: "d", int: "q"}


def storable(logs: dict[str, Any]) -> dict[str, Any]:
    """Returns the logs, with text in place of any object that a checkpoint can't hold."""
    return {name: each if _codec.can_hold(each) else str(each) for name, each in logs.items()}


class History:
    """Holds numbers in flat columns, so that a long run's saves stay as cheap as its first."""

    def __init__(
        self,
        epochs: Any = None,
        columns: dict[str, Any] | None = None,
        rows: dict[str, Any] | None = None,
    ) -> None:
        """`rows` has the places in `epochs` of a log that some epochs lack, as validations may."""
        self.epochs = array.array("q") if epochs is None else epochs
        self.columns, self.rows = columns or {}, rows or {}
        self._lacks_rows = columns is not None and rows is None

    @classmethod
    def of(cls, state: State, arrays: Mapping[str, Any]) -> "History":
        """A state that ends an epoch has that epoch's logs beside its history, and not in it."""
        history = cls(**_codec.decode(state.content["history"], arrays))
        if not state.clock.batch:
            history.append(state.clock.epoch - 1, state.describe().logs)
        return history

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "columns": self.columns, "rows": self.rows}

    def epochs_of(self, name: str) -> list[int]:
        if name in self.rows:
            return [self.epochs[row] for row in self.rows[name]]
        stride = len(self.epochs) // len(self.columns[name]) if self._is_evenly_spaced(name) else 1
        return list(self.epochs[stride - 1 :: stride])

    def _is_evenly_spaced(self, name: str) -> bool:
        """Returns whether a log is assumed to come at even intervals.

        Formats 1 and 2 have no `rows`, and even spacing is the best guess for their validations.
        """
        return self._lacks_rows and name.startswith("val_")

    def lengths(self) -> tuple[int, dict[str, int]]:
        return len(self.epochs), {name: len(column) for name, column in self.columns.items()}

    def up_to(self, lengths: tuple[int, dict[str, int]]) -> tuple[list[int], dict[str, list[Any]]]:
        """Returns the epochs and logs in the form of Keras's `History`, cut to these `lengths`."""
        epochs, columns = lengths
        return list(self.epochs[:epochs]), {
            n: list(self.columns[n][:k]) for n, k in columns.items()
        }

    def append(self, epoch: int, logs: dict[str, Any]) -> None:
        self.epochs.append(epoch)
        for name, value in storable(logs).items():
            typecode = _TYPECODES.get(type(value))
            column = self.columns.setdefault(name, array.array(typecode) if typecode else [])
            if isinstance(column, array.array) and type(column[0] if column else value) is not type(
                value
            ):
                column = self.columns[name] = list(column)
            if len(column) < (row := len(self.epochs) - 1) and name not in self.rows:
                stride = (
                    max((row + 1) // (len(column) + 1), 1) if self._is_evenly_spaced(name) else 1
                )
                self.rows[name] = array.array("q", range(stride - 1, stride * len(column), stride))
            if name in self.rows:
                self.rows[name].append(row)
            column.append(value)
