"""Reads the files that Keras's own `ModelCheckpoint` left."""

import collections
import contextlib
import io
import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from kerasx import _optimizers, _places
from kerasx._messages import warn
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._filepath import KERAS_SUFFIXES, Filepath

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MARKED = re.compile(r"epoch[-_.= ]?(\d+)", re.IGNORECASE)
# The 5 of `cp-005.weights.h5` or `weights.05-0.31.keras`; nothing in `resnet50.keras`.
_SET_APART = re.compile(r"(?<![^-_.= ])(?<!\d\.)(\d+)(?=[-_.])(?!\.\d)")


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
            families[_NUMBER.sub("#", path.name)].append(path)
    found = [
        Checkpoint(epoch, None, {}, path)
        for paths in families.values()
        for path, epoch in zip(paths, _epochs_in([path.name for path in paths]), strict=False)
    ]
    return sorted(found, key=lambda each: each.epoch)


def describe(path: Path) -> Checkpoint:
    """A single file. Its epoch is 0 unless its name leaves no doubt."""
    numbers = _MARKED.findall(path.name) or _SET_APART.findall(path.name)
    return Checkpoint(int(numbers[0]) if len(numbers) == 1 else 0, None, {}, path)


def _epochs_in(names: list[str]) -> list[int]:
    """The epochs in names that differ only in their numbers. Empty if they have none."""
    if _MARKED.search(names[0]):
        return [int(_MARKED.findall(name)[0]) for name in names]
    if len(names) == 1:
        candidates = [(number,) for number in _SET_APART.findall(names[0])]
    else:
        columns = zip(*map(_NUMBER.findall, names), strict=True)
        candidates = [each for each in columns if len(set(each)) > 1 and "".join(each).isdigit()]
    if len(candidates) > 1:
        raise CheckpointError(
            f"Which number in {names[-1]!r} is the epoch? Give the `filepath` with its `{{epoch}}`."
        )
    return [int(number) for column in candidates for number in column]


def to_origin(folder: Path, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Notes, for the store in `folder`, which file its run was taken over from."""
    if checkpoint is None:
        return {"taken_over": None}
    file = Path(os.path.relpath(checkpoint.path, folder)).as_posix()
    return {"taken_over": {"file": file, "epoch": checkpoint.epoch}}


def from_origin(folder: Path, origin: dict[str, Any] | None) -> Checkpoint | None:
    if not origin or not (source := origin["taken_over"]):
        return None
    return Checkpoint(source["epoch"], None, {}, Path(os.path.normpath(folder / source["file"])))


def newest_whole(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Keras writes in place, so a kill can leave its last file half written."""
    broken = []
    for checkpoint in reversed(checkpoints):
        try:
            with _open(checkpoint.path):
                pass
        except (OSError, zipfile.BadZipFile, KeyError):
            broken.append(str(checkpoint.path))
            continue
        if broken:
            warn(f"Passing over damaged checkpoints: {', '.join(broken)}.")
        return checkpoint
    if broken:
        raise CheckpointError(f"Every checkpoint is damaged: {', '.join(broken)}.")
    return None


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


def saved_learning_rate(path: Path) -> float | None:
    """The rate in a file, for a model that can't load the file yet."""
    with _open(path) as file:
        for group in ("optimizer/inner_optimizer", "optimizer"):
            if (rate := file.get(f"{group}/vars/1")) is not None:
                return float(rate[()]) if rate.shape == () else None
    return None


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
