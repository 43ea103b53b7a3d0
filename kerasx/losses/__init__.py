"""Triplet losses, and a way to combine losses."""

from kerasx.losses.combined import Combined
from kerasx.losses.triplet_hard import TripletHardLoss, triplet_hard_loss
from kerasx.losses.triplet_semihard import TripletSemiHardLoss, triplet_semihard_loss

__all__ = [
    "Combined",
    "TripletHardLoss",
    "TripletSemiHardLoss",
    "triplet_hard_loss",
    "triplet_semihard_loss",
]
