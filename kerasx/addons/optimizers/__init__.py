"""The optimizers and the cyclical learning rates of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.optimizers.averaging import SWA, AveragedOptimizerWrapper, MovingAverage
from kerasx.addons.optimizers.cyclical_learning_rate import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from kerasx.addons.optimizers.lamb import LAMB
from kerasx.addons.optimizers.lookahead import Lookahead
from kerasx.addons.optimizers.rectified import AdaBelief, RectifiedAdam
from kerasx.addons.optimizers.weight_decay_optimizers import SGDW, AdamW

__all__ = [
    "LAMB",
    "SGDW",
    "SWA",
    "AdaBelief",
    "AdamW",
    "AveragedOptimizerWrapper",
    "CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "Lookahead",
    "MovingAverage",
    "RectifiedAdam",
    "Triangular2CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
]

__getattr__ = _successors.explainer(__name__)
