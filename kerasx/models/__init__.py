"""Models whose training step is written once, for every backend."""

from kerasx.models.adversarial import Adversarial
from kerasx.models.step_model import StepModel
from kerasx.models.supervised import Supervised

__all__ = ["Adversarial", "StepModel", "Supervised"]
