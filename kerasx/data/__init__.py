"""Training data whose order is part of the run."""

from kerasx.data.batches import Batches

__all__ = ["Batches"]
