"""Keeps an edit of the frozen set or of the rates by layer, when a run goes on in spite of it."""

from collections.abc import Iterable, Sequence

from kerasx import _keras
from kerasx._fit._fit import Fit
from kerasx._model import _places, _rates
from kerasx._model._places import readable
from kerasx._resume._plan import Difference
from kerasx._resume._settings import FACTOR, FROZEN, STAGES
from kerasx.freezing import _changes


class EditedFlags:
    """Notes the script's flags where it was edited. The others stay as training has left them."""

    def __init__(self, fit: Fit, differences: Sequence[Difference]) -> None:
        self._fit, layers = fit, _places.layer_places(fit.model)
        names = {each.name for each in differences}
        # What the earlier stages have frozen isn't known, so the new ones start from the script's.
        has_other_stages = any(name.endswith(STAGES) for name in names)
        self._layers = [
            (each, each.trainable)
            for place, each in layers.items()
            if has_other_stages or f"{readable(place)}.trainable" in names
        ]
        # A model that TensorFlow builds in its first step has no weights among its settings.
        theirs = {id(each) for layer, _ in self._layers for each in _keras.own_variables(layer)}
        frozen, scaled = (_differing_in(part, differences) for part in (FROZEN, FACTOR))
        variables = {
            f"{readable(n)} weights": v for n, v in _places.variable_places(layers).items()
        }
        self._variables = [
            (each, each.trainable, _places.is_singled_out(each))
            for name, each in variables.items()
            if id(each) in theirs or name in frozen
        ]
        self._factors = [(v, _keras.rate_factor(v)) for n, v in variables.items() if n in scaled]

    def put_back(self) -> None:
        if not (self._layers or self._variables or self._factors):
            return
        with _changes.followed(self._fit.model):
            for layer, trainable in self._layers:
                _keras.set_own_trainable(layer, trainable)
            for variable, trainable, is_singled_out in self._variables:
                variable.trainable = trainable
                _places.set_singled_out(variable, is_singled_out)
            for variable, factor in self._factors:
                _keras.set_rate_factor(variable, factor)
            _rates.apply(self._fit.model)
            for each in self._fit.callbacks:
                if hasattr(type(each), "_kerasx_repeat_stages"):
                    each._kerasx_repeat_stages()


def _differing_in(part: str, differences: Iterable[Difference]) -> set[str]:
    """A variable's setting lists its shape and its flags, with commas."""

    def flag_in(setting: object) -> list[str]:
        return [each for each in str(setting).split(", ") if each.startswith(part)]

    return {name for name, old, new in differences if flag_in(old) != flag_in(new)}
