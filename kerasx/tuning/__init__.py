"""keras-tuner's tuners, in searches that lose nothing when they are killed."""

from kerasx.tuning.resumable import ResumableTuner as Resumable
from kerasx.tuning.tuners import BayesianOptimization, GridSearch, Hyperband, RandomSearch

__all__ = ["BayesianOptimization", "GridSearch", "Hyperband", "RandomSearch", "Resumable"]
