"""Reads the files that Keras's own `ModelCheckpoint` left."""

import collections
import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras
import numpy as np

from kerasx._model import _optimizers, _places
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._filepath import KERAS_SUFFIXES, Filepath
from kerasx.checkpoints._foreign import _numbering


def matching(filepath: Filepath, within_epochs: bool = False) -> list[Checkpoint]:
    """The files of a `filepath` that has `{epoch}`, oldest first."""
    if "epoch" not in filepath.fields:
        return []
    # A file that was written within an epoch is named for an epoch that is not complete.
    unfinished = within_epochs or "batch" in filepath.fields
    found = []
    for path, fields in filepath.matches().items():
        epoch, batch = int(fields.pop("epoch")), int(fields.pop("batch", 0))
        logs = {}
        for name, text in fields.items():
            with contextlib.suppress(ValueError):
                logs[name] = float(text)
        checkpoint = Checkpoint(max(epoch - unfinished, 0), None, logs, path)
        found.append(((epoch, batch, path.stat().st_mtime), checkpoint))
    return [checkpoint for _, checkpoint in sorted(found, key=lambda pair: pair[0])]


def numbered_in(folder: Path) -> list[Checkpoint]:
    """A folder's Keras files that have an epoch in their names, oldest first."""
    families = collections.defaultdict(list)
    for path in sorted(folder.glob("*")):
        if path.name.endswith(KERAS_SUFFIXES) and path.is_file():
            families[_numbering.family(path.name)].append(path)
    found = [
        Checkpoint(epoch, None, {}, path)
        for paths in families.values()
        for path, epoch in zip(
            paths, _numbering.epochs_in([path.name for path in paths]), strict=False
        )
    ]
    return sorted(found, key=lambda each: each.epoch)


def describe(path: Path) -> Checkpoint:
    """A single file. Its epoch is 0 unless its name leaves no doubt."""
    return Checkpoint(_numbering.epoch_in(path.name), None, {}, path)


def is_whole(path: Path) -> bool:
    try:
        with _open(path):
            return True
    except (OSError, zipfile.BadZipFile, KeyError):
        return False


def load(model: keras.Model, path: Path, with_optimizer: bool = True) -> bool:
    """Loads all of a built model's weights, or none. Returns whether the optimizer came along."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and with_optimizer and not optimizer.built:
        # Keras drops the state of an optimizer that isn't built.
        _optimizers.build(model, optimizer, model.trainable_variables)
    optimizers = _places.optimizer_places(_places.layer_places(model)).values()
    slots = [variable for each in optimizers for variable in each.variables]
    weights_before, slots_before = _values(model.weights), _values(slots)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.load_weights(path)
        has_optimizer = not any("Skipping variable loading" in str(w.message) for w in caught)
        if optimizer is not None and not path.name.endswith((".keras", ".weights.h5")):
            has_optimizer = with_optimizer and _load_legacy_optimizer(optimizer, path)
    except ValueError as error:
        _assign(model.weights, weights_before)
        _assign(slots, slots_before)
        raise CheckpointError(f"The model doesn't fit {path}. {error}") from error
    if not (has_optimizer and with_optimizer):
        _assign(slots, slots_before)
    return has_optimizer


def _load_legacy_optimizer(optimizer: keras.Optimizer, path: Path) -> bool:
    with _open(path) as file:
        group = file.get("optimizer_weights")
        values = [group[name][()] for name in group.attrs["weight_names"]] if group else []
    if [np.shape(value) for value in values] != [tuple(v.shape) for v in optimizer.variables]:
        return False
    _assign(optimizer.variables, values)
    return True


@contextlib.contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    source: Path | io.BytesIO = path
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        yield file


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [keras.ops.convert_to_numpy(variable).copy() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
