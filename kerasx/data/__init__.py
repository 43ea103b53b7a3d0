"""Training data whose order is part of the run."""

from kerasx.data.batches import Batches
from kerasx.data.resumable import Resumable

__all__ = ["Batches", "Resumable"]
