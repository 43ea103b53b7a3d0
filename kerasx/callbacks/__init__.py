"""Callbacks for Keras's standard `model.fit`."""

from kerasx.callbacks.freeze_schedule import FreezeSchedule
from kerasx.callbacks.model_checkpoint import ModelCheckpoint
from kerasx.callbacks.retrieval_scores import RetrievalScores

__all__ = ["FreezeSchedule", "ModelCheckpoint", "RetrievalScores"]
