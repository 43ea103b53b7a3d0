"""Makes a model's optimizers heed the factors on its variables' learning rates."""

import functools
from typing import Any

import keras

from kerasx import _keras
from kerasx._model import _places
from kerasx._model._named_optimizers import leaves

_FOLLOWS = "_kerasx_keeps_rates"


def apply(model: keras.Model) -> None:
    """The optimizers of later calls of `compile` heed them too."""
    if all(_keras.rate_factor(each) == 1 for each in model.weights):
        return
    for optimizer in _places.optimizer_places(_places.layer_places(model)).values():
        for leaf in leaves(optimizer):
            _keras.Updates.of(leaf)
    if _FOLLOWS not in vars(model):
        compile_model = model.compile

        @functools.wraps(compile_model)
        def compile_with_rates(*arguments: Any, **keywords: Any) -> None:
            compile_model(*arguments, **keywords)
            apply(model)

        _keras.shadow(model, "compile", compile_with_rates)
        vars(model)[_FOLLOWS] = True
