"""Keras 3 neither trains nor saves a plain `tf.Variable`, so each becomes one of Keras's."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasx import _keras
from kerasx._model import _places


def adopt(model: keras.Layer) -> bool:
    """Replaces those in the attributes of the script's layers. Returns whether there were any."""
    count = len(model.variables)
    for layer in _places.layer_places(model).values():
        if not type(layer).__module__.startswith("keras."):
            for name in list(vars(layer)):
                adopt_attribute(model, layer, name)
    return len(model.variables) > count


def adopt_attribute(model: keras.Layer, layer: keras.Layer, name: str) -> None:
    def replaced(value: Any) -> Any:
        if not isinstance(value, tf.Variable):
            return value
        if shared := [each for each in model.variables if each.value is value]:
            return shared[0]
        # It holds the very same variable, so what the script keeps of that stays current.
        with tf.init_scope():
            own = keras.Variable(value, dtype=value.dtype, trainable=value.trainable, name=name)
        own.constraint = value.constraint and _Constraint(value.constraint)
        _keras.track_layer_variable(layer, own)
        return own

    value = vars(layer).get(name)
    if not _keras.is_bookkeeping(name) and _has_variables(value):
        vars(layer)[name] = tf.nest.map_structure(replaced, value)


def _has_variables(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_variables, value.values() if isinstance(value, dict) else value))
    return isinstance(value, tf.Variable)


class _Constraint(keras.constraints.Constraint):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self, value: Any) -> Any:
        return self._function(tf.convert_to_tensor(value))
