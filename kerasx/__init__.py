"""Drop-in pieces for Keras 3's `model.fit`, on TensorFlow, JAX and PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kerasx import callbacks, checkpoints, data, distribute, losses, metrics, models, summary
from kerasx._messages import KerasxWarning
from kerasx.cycles import fit_cycles
from kerasx.freezing import FreezeReport, freeze, unfreeze
from kerasx.rates import RateReport, RateSweep, decay_rates, find_learning_rate, scale_rates

if TYPE_CHECKING:
    from kerasx import addons, tuning

__version__ = "0.1.0"

__all__ = [
    "FreezeReport",
    "KerasxWarning",
    "RateReport",
    "RateSweep",
    "addons",
    "callbacks",
    "checkpoints",
    "data",
    "decay_rates",
    "distribute",
    "find_learning_rate",
    "fit_cycles",
    "freeze",
    "losses",
    "metrics",
    "models",
    "scale_rates",
    "summary",
    "tuning",
    "unfreeze",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("addons", "tuning"):
        raise AttributeError(f"module 'kerasx' has no attribute {name!r}")
    return importlib.import_module(f"kerasx.{name}")
