"""Models whose training step is written once for every backend, or was for TensorFlow 2."""

from kerasx.models.adversarial import Adversarial
from kerasx.models.step_model import StepModel
from kerasx.models.supervised import Supervised
from kerasx.models.tf2_model import TF2Model

__all__ = ["Adversarial", "StepModel", "Supervised", "TF2Model"]
