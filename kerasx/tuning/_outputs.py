"""Gives the callbacks that write files a folder for each trial and execution."""

import os
from pathlib import Path
from typing import Any

import keras
from keras_tuner.errors import FatalTypeError

from kerasx.checkpoints._filepath import escaped
from kerasx.summary._event_files import EventFile, Moment


def move_files(callback: keras.callbacks.Callback, subfolder: str) -> None:
    """Moves a stock callback's files into the trial's folder. kerasx's own ask the trial."""
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        raise FatalTypeError("This tuner resumes its trials by itself. Leave BackupAndRestore out.")
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        folder, name = os.path.split(callback.filepath)  # A `Path` would spoil a URL.
        callback.filepath = "/".join(filter(None, [folder, escaped(subfolder), name]))
    elif isinstance(callback, keras.callbacks.CSVLogger):
        path = Path(callback.filename)
        (path.parent / subfolder).mkdir(parents=True, exist_ok=True)
        callback.filename = str(path.parent / subfolder / path.name)


def write_hparams(log_dir: str, trial_id: str, values: dict[str, Any]) -> None:
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    file = EventFile(log_dir, "hparams", first_step=0)
    file.write(hparams_pb(values, trial_id), 0, Moment(0, 0))
    file.close()
