"""Makes a model's optimizers heed the factors on its variables' learning rates."""

import functools
from typing import Any

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _places
from kerasx._model._named_optimizers import leaves

_FOLLOWS = "_kerasx_keeps_rates"


def apply(model: keras.Model) -> None:
    """Makes the model's optimizers use the rate factors, also after a later `compile`."""
    if not _has_factors(model):
        return
    for optimizer in _places.optimizer_places(_places.layer_places(model)).values():
        for leaf in leaves(optimizer):
            _keras.Updates.of(leaf)
    if _FOLLOWS in vars(model):
        return
    compile_model, wire_model = model.compile, model.symbolic_call

    @functools.wraps(compile_model)
    def compile_with_rates(*arguments: Any, **keywords: Any) -> None:
        compile_model(*arguments, **keywords)
        apply(model)

    def wire_with_warning(*arguments: Any, **keywords: Any) -> Any:
        if _has_factors(model):
            warn(
                f"A model that is built around {model.name} lacks its factors on the learning "
                "rate. Call `scale_rates` or `decay_rates` again, once that model is compiled."
            )
        return wire_model(*arguments, **keywords)

    _keras.shadow(model, "compile", compile_with_rates)
    _keras.shadow(model, "symbolic_call", wire_with_warning)
    vars(model)[_FOLLOWS] = True


def _has_factors(model: keras.Model) -> bool:
    return any(_keras.rate_factor(each) != 1 for each in model.weights)
