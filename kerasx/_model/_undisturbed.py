"""Lets a model be called or evaluated without affecting its training."""

import contextlib
from collections.abc import Iterator

import keras

from kerasx import _keras
from kerasx._model import _generators, _places


@contextlib.contextmanager
def undisturbed(model: keras.Model) -> Iterator[None]:
    """Puts back all that an evaluation may change."""
    _keras.sync_state(model)
    layers = _places.layer_places(model).values()
    changeable = [*model.metrics_variables, *(v for layer in layers for v in _running_state(layer))]
    values = [keras.ops.copy(variable.value) for variable in changeable]
    generators = _generators.capture()
    try:
        yield
        # The evaluation may have built new metrics, which have no values to put back.
        model.reset_metrics()
    finally:
        for variable, value in zip(changeable, values, strict=True):
            variable.assign(value)
        _generators.restore(generators)
        if keras.backend.backend() == "torch":
            model.train()


def _running_state(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that a call may change, such as statistics and seeds.

    Frozen and quantized weights are left out, because they are large and don't change.
    """
    weights = set(map(id, _keras.own_trainable_weights(layer)))
    quantized = ("int8", "uint8") if layer.quantization_mode else ()
    others = (each for each in _keras.own_variables(layer) if id(each) not in weights)
    return [each for each in others if each.dtype not in quantized]
