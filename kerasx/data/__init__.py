"""Training data whose order is part of the run."""

from kerasx.data.batches import Batches
from kerasx.data.class_balanced import ClassBalanced, sample_classes
from kerasx.data.resumable import Resumable

__all__ = ["Batches", "ClassBalanced", "Resumable", "sample_classes"]
