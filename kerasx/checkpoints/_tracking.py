"""Gives everything in `track` the one protocol: `state_dict` and `load_state_dict`."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from kerasx import _arrays, _places
from kerasx import _keras_compat as compat
from kerasx.checkpoints._checkpoint import CheckpointError


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "cooldown_counter", "best"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: (compat.SWAP_EMA_STATE,),
    # These have no state of their own: a rate is the optimizer's.
    keras.callbacks.LearningRateScheduler: (),
    keras.callbacks.RemoteMonitor: (),
    keras.callbacks.TerminateOnNaN: (),
}


def adapt(item: Any) -> Stateful:
    # On PyTorch a layer has a `state_dict`, but one that goes by automatic names.
    if isinstance(item, keras.Layer | keras.Variable | keras.random.SeedGenerator):
        return _Variables(item)
    if isinstance(item, Stateful) and not isinstance(item, type):
        return item
    if isinstance(item, keras.callbacks.CSVLogger):
        return CSVRows(item)
    if isinstance(item, np.random.Generator):
        return _Attributes(item.bit_generator, ("state",))
    for kind, names in _ATTRIBUTES.items():
        if isinstance(item, kind):
            return _Attributes(item, names)
    raise TypeError(
        "Everything in `track` must have `state_dict()` and `load_state_dict(state)`, or be a "
        "stock Keras callback with state, a variable, a layer or a NumPy generator. Data goes in "
        f"`kerasx.data.Batches` or `kerasx.data.Resumable`. Received: {type(item).__name__}"
    )


def is_trackable(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, (Stateful, keras.callbacks.CSVLogger, *_ATTRIBUTES))


def name_all(items: Iterable[Any]) -> dict[str, Any]:
    """Names each item once, for its class and its rank among those of the class."""
    unique = {id(item): item for item in items}.values()
    return _places.numbered((type(item).__name__, item) for item in unique)


def has_stopped_early(item: Any) -> bool:
    return isinstance(item, keras.callbacks.EarlyStopping) and item.stopped_epoch > 0


class _Attributes:
    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): getattr(self._owner, name, None) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._names:
            setattr(self._owner, name, state[name.lstrip("_")])


class _Variables:
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def state_dict(self) -> dict[str, np.ndarray]:
        return {place: _arrays.view(variable) for place, variable in self._variables().items()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        variables = self._variables()
        shapes = {place: tuple(variable.shape) for place, variable in variables.items()}
        saved = {place: values.shape for place, values in state.items()}
        if shapes != saved:
            raise CheckpointError(
                f"The tracked {self._owner.name} has the variables {shapes}, and the checkpoint "
                f"has {saved}. A tracked layer must be built."
            )
        for place, variable in variables.items():
            variable.assign(state[place].astype(variable.dtype))

    def _variables(self) -> dict[str, keras.Variable]:
        if isinstance(self._owner, keras.Layer):
            return _places.variable_places(_places.layer_places(self._owner))
        return {"value": getattr(self._owner, "state", self._owner)}


class CSVRows:
    """A `CSVLogger`'s state is its file, which it empties or appends to at each start."""

    def __init__(self, logger: keras.callbacks.CSVLogger) -> None:
        self._logger = logger
        self._path = Path(logger.filename)
        self._found = self.state_dict()["rows"]  # Before the logger has begun.

    def keep_rows_before(self, epoch: int) -> None:
        """For a run whose checkpoint lacks the log: goes on from the file as it was found."""
        header, *rows = self._found.splitlines(keepends=True) or [b""]
        separator = self._logger.sep.encode()
        first, *keys = header.strip().split(separator)
        if first != b"epoch":
            return
        while rows and not (rows[-1].endswith(b"\n") and _epoch_of(rows[-1], separator) < epoch):
            rows.pop()
        self.load_state_dict(
            {"rows": b"".join([header, *rows]), "keys": [k.decode() for k in keys]}
        )

    def state_dict(self) -> dict[str, Any]:
        rows = self._path.read_bytes() if self._path.exists() else b""
        return {"rows": rows, "keys": self._logger.keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        logger = self._logger
        logger.csv_file.close()
        self._path.write_bytes(state["rows"])
        logger.csv_file = self._path.open("a")
        logger.keys, logger.writer = state["keys"], None
        if not state["rows"]:
            logger.append_header = True
        if logger.keys is not None:
            # With a writer in place, it won't write the header again.
            logger.writer = csv.DictWriter(
                logger.csv_file, ["epoch", *logger.keys], delimiter=logger.sep
            )


def _epoch_of(row: bytes, separator: bytes) -> float:
    cell = row.partition(separator)[0]
    return int(cell) if cell.isdigit() else float("inf")
