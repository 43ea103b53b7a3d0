"""Drop-in pieces for Keras 3's `model.fit`, on TensorFlow, JAX and PyTorch."""

from kerasx import callbacks, checkpoints, data, losses, metrics, models
from kerasx._messages import KerasxWarning

__version__ = "0.1.0.dev0"

__all__ = ["KerasxWarning", "callbacks", "checkpoints", "data", "losses", "metrics", "models"]
