"""The logs of all of a run's epochs."""

import array
from typing import Any

from kerasx.checkpoints._storage import _codec

_TYPECODES = {float: "d", int: "q"}


def storable(logs: dict[str, Any]) -> dict[str, Any]:
    """A callback may log any object. One that a checkpoint can't hold is kept as text."""
    return {name: each if _codec.can_hold(each) else str(each) for name, each in logs.items()}


class History:
    """Holds numbers in flat columns, so that a long run's saves stay as cheap as its first."""

    def __init__(self, epochs: Any = None, columns: dict[str, Any] | None = None) -> None:
        self.epochs = array.array("q") if epochs is None else epochs
        self.columns = columns or {}

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "columns": self.columns}

    def lengths(self) -> tuple[int, dict[str, int]]:
        return len(self.epochs), {name: len(column) for name, column in self.columns.items()}

    def up_to(self, lengths: tuple[int, dict[str, int]]) -> tuple[list[int], dict[str, list[Any]]]:
        """As Keras's `History` has it, when it had these `lengths`."""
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
            column.append(value)
