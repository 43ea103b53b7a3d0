"""Callbacks for Keras's standard `model.fit`."""

from kerasx.callbacks.model_checkpoint import ModelCheckpoint

__all__ = ["ModelCheckpoint"]
