"""The layers of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.layers.adaptive_pooling import (
    AdaptiveAveragePooling1D,
    AdaptiveAveragePooling2D,
    AdaptiveAveragePooling3D,
    AdaptiveMaxPooling1D,
    AdaptiveMaxPooling2D,
    AdaptiveMaxPooling3D,
)
from kerasx.addons.layers.crf import CRF
from kerasx.addons.layers.gelu import GELU
from kerasx.addons.layers.multihead_attention import MultiHeadAttention
from kerasx.addons.layers.normalizations import GroupNormalization, InstanceNormalization
from kerasx.addons.layers.sparsemax import Sparsemax
from kerasx.addons.layers.spectral_normalization import SpectralNormalization
from kerasx.addons.layers.stochastic_depth import StochasticDepth
from kerasx.addons.layers.wrappers import WeightNormalization

__all__ = [
    "CRF",
    "GELU",
    "AdaptiveAveragePooling1D",
    "AdaptiveAveragePooling2D",
    "AdaptiveAveragePooling3D",
    "AdaptiveMaxPooling1D",
    "AdaptiveMaxPooling2D",
    "AdaptiveMaxPooling3D",
    "GroupNormalization",
    "InstanceNormalization",
    "MultiHeadAttention",
    "Sparsemax",
    "SpectralNormalization",
    "StochasticDepth",
    "WeightNormalization",
]

__getattr__ = _successors.explainer(__name__)
