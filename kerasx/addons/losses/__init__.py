"""The losses of tensorflow-addons."""

from kerasx.addons import _successors
from kerasx.addons.losses.contrastive import ContrastiveLoss, contrastive_loss
from kerasx.addons.losses.focal_loss import SigmoidFocalCrossEntropy, sigmoid_focal_crossentropy
from kerasx.addons.losses.giou import GIoULoss, giou_loss
from kerasx.addons.losses.kappa_loss import WeightedKappaLoss
from kerasx.addons.losses.lifted import LiftedStructLoss, lifted_struct_loss
from kerasx.addons.losses.npairs import (
    NpairsLoss,
    NpairsMultilabelLoss,
    npairs_loss,
    npairs_multilabel_loss,
)
from kerasx.addons.losses.quantiles import PinballLoss, pinball_loss
from kerasx.losses import (
    TripletHardLoss,
    TripletSemiHardLoss,
    triplet_hard_loss,
    triplet_semihard_loss,
)

__all__ = [
    "ContrastiveLoss",
    "GIoULoss",
    "LiftedStructLoss",
    "NpairsLoss",
    "NpairsMultilabelLoss",
    "PinballLoss",
    "SigmoidFocalCrossEntropy",
    "TripletHardLoss",
    "TripletSemiHardLoss",
    "WeightedKappaLoss",
    "contrastive_loss",
    "giou_loss",
    "lifted_struct_loss",
    "npairs_loss",
    "npairs_multilabel_loss",
    "pinball_loss",
    "sigmoid_focal_crossentropy",
    "triplet_hard_loss",
    "triplet_semihard_loss",
]

__getattr__ = _successors.explainer(__name__)
