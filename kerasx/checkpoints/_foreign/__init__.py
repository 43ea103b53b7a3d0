"""Checkpoints that kerasx didn't write: the files of Keras 3, and those of TensorFlow 2."""

import os
from pathlib import Path
from typing import Any

import keras

from kerasx._messages import warn
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._filepath import KERAS_SUFFIXES, Filepath
from kerasx.checkpoints._foreign import _keras_files
from kerasx.checkpoints._foreign._tf2 import files as tf2_files
from kerasx.checkpoints._foreign._tf2 import loading as tf2_loading


def at(filepath: Filepath, within_epochs: bool = False) -> list[Checkpoint]:
    """The run that a checkpoint with this `filepath` would go on with, oldest first."""
    if not filepath.has_keras_files:
        return tf2_files.in_folder(filepath.root)
    if found := _keras_files.matching(filepath, within_epochs):
        return found
    # Beside a Keras file, one with no epoch is more likely a pretrained model than this run.
    is_run = "epoch" in filepath.fields or (filepath.root / tf2_files.STATS).exists()
    return [each for each in tf2_files.in_folder(filepath.root) if each.epoch] if is_run else []


def is_keras_file(path: Path) -> bool:
    return path.name.endswith(KERAS_SUFFIXES) and not tf2_files.prefix_of(path)


def newest_whole(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Keras writes in place, so a kill can leave its last file half written."""
    broken = []
    for checkpoint in reversed(checkpoints):
        files = _keras_files if is_keras_file(checkpoint.path) else tf2_files
        if not files.is_whole(checkpoint.path):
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
    if is_keras_file(path):
        return _keras_files.load(model, path, with_optimizer)
    has_optimizer = with_optimizer and getattr(model, "optimizer", None) is not None
    return tf2_loading.load(model, path, has_optimizer).has_optimizer


def saved_step(checkpoint: Checkpoint) -> int | None:
    """The step of a TensorFlow 2 run, whose epoch may not be known."""
    if is_keras_file(checkpoint.path) or checkpoint.step is not None:
        return checkpoint.step
    count = tf2_loading.saved_scalar(checkpoint.path, "iterations", "iter")
    return None if count is None else int(count)


def to_origin(folder: Path, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Notes, for the store in `folder`, which file its run was taken over from."""
    if checkpoint is None:
        return {"taken_over": None}
    file = Path(os.path.relpath(checkpoint.path, folder)).as_posix()
    return {"taken_over": {"file": file, "epoch": checkpoint.epoch, "step": checkpoint.step}}


def from_origin(folder: Path, origin: dict[str, Any] | None) -> Checkpoint | None:
    if not origin or not (source := origin["taken_over"]):
        return None
    return Checkpoint(
        source["epoch"], source.get("step"), {}, Path(os.path.normpath(folder / source["file"]))
    )
