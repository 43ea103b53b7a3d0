"""Reads the files that Keras's own `ModelCheckpoint` left."""

import contextlib
import io
import os
import re
import tempfile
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
from kerasx.checkpoints._foreign import _names, _numbering
from kerasx.checkpoints._storage import _seam

SUFFIXES = (*KERAS_SUFFIXES, ".hdf5")  # Keras 3 reads the last, but only Keras 2 writes it.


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
    """A folder's Keras files that have a number in their names, oldest first.

    The epoch is 0 where the number may be something else.
    """
    found = []
    for family in _families(folder):
        epochs = _numbering.epochs_in(list(family.values()))
        if epochs or any(map(_numbering.has_count, family.values())) or len(family) > 1:
            numbered = zip(epochs or [0] * len(family), family, strict=True)
            found += [Checkpoint(epoch, None, {}, path) for epoch, path in numbered]
    return sorted(found, key=lambda each: each.epoch)


def describe(path: Path) -> Checkpoint:
    """A single file. Its epoch is 0 unless its name, and those of its like, leave no doubt."""
    family = next((each for each in _families(path.parent) if path in each), {path: stem(path)})
    try:
        epochs = _numbering.epochs_in(list(family.values()))
    except CheckpointError:
        epochs = None
    return Checkpoint(epochs[list(family).index(path)] if epochs else 0, None, {}, path)


def stem(path: Path) -> str:
    return re.sub(r"\.(weights\.h5|h5|hdf5|keras)$", "", path.name)


def _families(folder: Path) -> list[dict[Path, str]]:
    paths = (path for path in folder.glob("*") if path.name.endswith(SUFFIXES))
    return _numbering.families((path, stem(path)) for path in paths if path.is_file())


def is_whole(path: Path) -> bool:
    try:
        with _open(path):
            return True
    except (OSError, zipfile.BadZipFile, KeyError, ValueError):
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
            is_legacy = _load_weights(model, path)
        has_optimizer = not any("Skipping variable loading" in str(w.message) for w in caught)
        if optimizer is not None and is_legacy:
            has_optimizer = with_optimizer and _load_legacy_optimizer(optimizer, path)
    except (ValueError, KeyError, OSError) as error:
        _assign(model.weights, weights_before)
        _assign(slots, slots_before)
        raise CheckpointError(f"The model doesn't fit {path}. {error}") from error
    if not (has_optimizer and with_optimizer):
        _assign(slots, slots_before)
    return has_optimizer


def load_fitting(model: keras.Model, path: Path) -> list[str]:
    """Keras's own warnings say what it has left out."""
    optimizers = _places.optimizer_places(_places.layer_places(model)).values()
    slots = [variable for each in optimizers for variable in each.variables]
    # Keras would set both of LoRA's factors to zero, from where neither can learn.
    adapters = [each for each in model.weights if each.name.startswith("lora_")]
    before = _values([*slots, *adapters])
    with _open(path) as file:
        is_legacy = "layer_names" in file.attrs or "model_weights" in file
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        by_name = is_legacy and not path.name.endswith((".keras", ".weights.h5"))
        model.load_weights(path, skip_mismatch=True, **({"by_name": True} if by_name else {}))
    _assign([*slots, *adapters], before)
    messages = (" ".join(str(n.message).split()) for n in caught if n.category is UserWarning)
    skipped = [each for each in messages if not each.startswith("Skipping variable loading")]
    return skipped + [f"{each.path} is not in the checkpoint" for each in adapters]


def _load_weights(model: keras.Model, path: Path) -> bool:
    """Returns whether the file has Keras 2's layout."""
    with _open(path) as file:
        group = file if "layer_names" in file.attrs else file.get("model_weights", file)
        is_legacy = "layer_names" in group.attrs or "layer_names0" in group.attrs
        by_name = is_legacy and _needs_names(model, group)
    arguments = {"by_name": True} if by_name else {}
    if not (is_legacy and path.name.endswith((".keras", ".weights.h5"))):
        model.load_weights(path, **arguments)
        return is_legacy
    # Keras 3 goes by the suffix, but Keras 2 wrote its layout under any name.
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, "legacy.h5")).symlink_to(path.absolute())
        model.load_weights(link, **arguments)
    return True


def _needs_names(model: keras.Model, group: h5py.Group) -> bool:
    """Keras pairs a legacy file's layers by their order, in which branches can change places."""
    names = map(os.fsdecode, group.attrs.get("layer_names", ()))
    saved = [name for name in names if len(group[name].attrs.get("weight_names", ()))]
    layers = [each for each in model.layers if each.weights]
    if sorted(saved) != sorted(each.name for each in layers):
        return False
    moved = [each for each, name in zip(layers, saved, strict=True) if each.name != name]
    if any(_names.is_automatic(each.name, each) for each in moved):
        raise ValueError(
            f"The layers {[each.name for each in moved]} are in another order there, and their "
            "automatic names don't say which is which. `model.load_weights(path)` pairs them by "
            "their order, and with `by_name=True` by their names."
        )
    return bool(moved)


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
    _seam.fetch(path)
    source: Path | io.BytesIO = path
    if path.name.endswith(".keras") and not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        yield file


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [keras.ops.convert_to_numpy(variable).copy() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
