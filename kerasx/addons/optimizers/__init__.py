"""The optimizers and the cyclical learning rates of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.optimizers.averaging import SWA, AveragedOptimizerWrapper, MovingAverage
from kerasx.addons.optimizers.cyclical_learning_rate import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from kerasx.addons.optimizers.discriminative_layer_training import MultiOptimizer
from kerasx.addons.optimizers.lamb import LAMB
from kerasx.addons.optimizers.lazy_adam import LazyAdam
from kerasx.addons.optimizers.lookahead import Lookahead
from kerasx.addons.optimizers.rectified import AdaBelief, RectifiedAdam
from kerasx.addons.optimizers.weight_decay_optimizers import (
    SGDW,
    AdamW,
    DecoupledWeightDecayExtension,
    extend_with_decoupled_weight_decay,
)

__all__ = [
    "LAMB",
    "SGDW",
    "SWA",
    "AdaBelief",
    "AdamW",
    "AveragedOptimizerWrapper",
    "CyclicalLearningRate",
    "DecoupledWeightDecayExtension",
    "ExponentialCyclicalLearningRate",
    "LazyAdam",
    "Lookahead",
    "MovingAverage",
    "MultiOptimizer",
    "RectifiedAdam",
    "Triangular2CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
    "extend_with_decoupled_weight_decay",
]

__getattr__ = _successors.explainer(__name__)
