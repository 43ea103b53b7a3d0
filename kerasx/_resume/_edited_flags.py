"""Keeps an edit of the frozen set or of the rates by layer, when a run goes on in spite of it."""

from collections.abc import Iterable

import keras

from kerasx import _keras
from kerasx._model import _places, _rates
from kerasx._resume._plan import Difference
from kerasx._resume._settings import readable
from kerasx.freezing import _changes


class EditedFlags:
    """Notes the script's flags where it was edited. The others stay as training has left them."""

    def __init__(self, model: keras.Model, differences: Iterable[Difference]) -> None:
        names, layers = {each.name for each in differences}, _places.layer_places(model)
        edited = [each for at, each in layers.items() if f"{readable(at)}.trainable" in names]
        # A model that TensorFlow builds in its first step has no weights among its settings.
        theirs = {id(each) for layer in edited for each in _keras.own_variables(layer)}
        self._model, self._layers = model, [(each, each.trainable) for each in edited]
        self._variables = [
            (each, each.trainable, _places.is_singled_out(each), _keras.rate_factor(each))
            for place, each in _places.variable_places(layers).items()
            if id(each) in theirs or f"{readable(place)} weights" in names
        ]

    def put_back(self) -> None:
        if not (self._layers or self._variables):
            return
        with _changes.followed(self._model):
            for layer, trainable in self._layers:
                _keras.set_own_trainable(layer, trainable)
            for variable, trainable, is_singled_out, factor in self._variables:
                variable.trainable = trainable
                _places.set_singled_out(variable, is_singled_out)
                _keras.set_rate_factor(variable, factor)
            _rates.apply(self._model)
