"""Drop-in pieces for Keras 3's `model.fit`, on TensorFlow, JAX and PyTorch."""

from kerasx import callbacks, checkpoints, data, losses, metrics, models, summary
from kerasx._messages import KerasxWarning
from kerasx.cycles import fit_cycles
from kerasx.freezing import FreezeReport, freeze, unfreeze

__version__ = "0.1.0.dev0"

__all__ = [
    "FreezeReport",
    "KerasxWarning",
    "callbacks",
    "checkpoints",
    "data",
    "fit_cycles",
    "freeze",
    "losses",
    "metrics",
    "models",
    "summary",
    "unfreeze",
]
