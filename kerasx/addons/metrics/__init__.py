"""The metrics of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.metrics.agreement import CohenKappa, MatthewsCorrelationCoefficient
from kerasx.addons.metrics.by_class import F1Score, FBetaScore, MultiLabelConfusionMatrix
from kerasx.addons.metrics.hamming import HammingLoss, hamming_distance, hamming_loss_fn
from kerasx.addons.metrics.pearson import PearsonsCorrelation
from kerasx.addons.metrics.r_square import RSquare

__all__ = [
    "CohenKappa",
    "F1Score",
    "FBetaScore",
    "HammingLoss",
    "MatthewsCorrelationCoefficient",
    "MultiLabelConfusionMatrix",
    "PearsonsCorrelation",
    "RSquare",
    "hamming_distance",
    "hamming_loss_fn",
]

__getattr__ = _successors.explainer(__name__)
