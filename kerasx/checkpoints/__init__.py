"""Finds and restores what `kerasx.callbacks.ModelCheckpoint` saved."""

from kerasx.checkpoints._average import average
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._discovery import best, current_epoch, latest, list_checkpoints
from kerasx.checkpoints._foreign._tf2.loading import LoadReport, load_tf_weights
from kerasx.checkpoints._restore import restore

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "LoadReport",
    "average",
    "best",
    "current_epoch",
    "latest",
    "list_checkpoints",
    "load_tf_weights",
    "restore",
]
