"""The layers of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.layers.crf import CRF
from kerasx.addons.layers.gelu import GELU
from kerasx.addons.layers.normalizations import GroupNormalization, InstanceNormalization
from kerasx.addons.layers.stochastic_depth import StochasticDepth
from kerasx.addons.layers.wrappers import WeightNormalization

__all__ = [
    "CRF",
    "GELU",
    "GroupNormalization",
    "InstanceNormalization",
    "StochasticDepth",
    "WeightNormalization",
]

__getattr__ = _successors.explainer(__name__)
