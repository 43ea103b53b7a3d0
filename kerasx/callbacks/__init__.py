"""Callbacks for Keras's standard `model.fit`."""

from kerasx.callbacks.average_weights import AverageWeights
from kerasx.callbacks.evaluate_every import EvaluateEvery
from kerasx.callbacks.freeze_schedule import FreezeSchedule
from kerasx.callbacks.model_checkpoint import ModelCheckpoint
from kerasx.callbacks.retrieval_scores import RetrievalScores
from kerasx.callbacks.stop_at import StopAt
from kerasx.callbacks.tensorboard import TensorBoard, TensorBoardFix

__all__ = [
    "AverageWeights",
    "EvaluateEvery",
    "FreezeSchedule",
    "ModelCheckpoint",
    "RetrievalScores",
    "StopAt",
    "TensorBoard",
    "TensorBoardFix",
]
