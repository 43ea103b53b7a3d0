"""Drop-in pieces for Keras 3's `model.fit`, on TensorFlow, JAX and PyTorch."""

from typing import TYPE_CHECKING

from kerasx import _lazy
from kerasx._messages import KerasxWarning

if TYPE_CHECKING:
    from kerasx import (
        addons,
        callbacks,
        checkpoints,
        data,
        distribute,
        losses,
        metrics,
        models,
        summary,
        tuning,
    )
    from kerasx.cycles import fit_cycles
    from kerasx.freezing import FreezeReport, freeze, unfreeze
    from kerasx.rates import RateReport, RateSweep, decay_rates, find_learning_rate, scale_rates
    from kerasx.recovery import NaNReport, explain_nan

__version__ = "0.3.0"

__all__ = [
    "FreezeReport",
    "KerasxWarning",
    "NaNReport",
    "RateReport",
    "RateSweep",
    "addons",
    "callbacks",
    "checkpoints",
    "data",
    "decay_rates",
    "distribute",
    "explain_nan",
    "find_learning_rate",
    "fit_cycles",
    "freeze",
    "losses",
    "metrics",
    "models",
    "scale_rates",
    "summary",
    "tuning",
    "unfreeze",
]

_HOMES = {
    "fit_cycles": "cycles",
    **dict.fromkeys(("FreezeReport", "freeze", "unfreeze"), "freezing"),
    **dict.fromkeys(("RateReport", "RateSweep", "find_learning_rate"), "rates"),
    **dict.fromkeys(("decay_rates", "scale_rates"), "rates"),
    **dict.fromkeys(("NaNReport", "explain_nan"), "recovery"),
}
_MODULES = {*__all__, *_HOMES.values()} - {*_HOMES, "KerasxWarning"}

__getattr__ = _lazy.attributes(__name__, {**_HOMES, **{name: name for name in _MODULES}})


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_lazy.register_classes_with_keras(_MODULES)
