"""A value that a traced step reads anew each time, though it is no variable of the model's."""

from typing import Any

import keras
import numpy as np

from kerasx import _keras


class Live:
    def __init__(self, value: np.ndarray) -> None:
        self.value = value
        # On JAX, a variable outside the model's state would be a constant of the trace.
        self._is_jax = keras.backend.backend() == "jax"
        if self._is_jax:
            import jax

            self._holder = jax.new_ref(_on_all_devices(value))
        else:
            self._holder = keras.Variable(value, trainable=False, autocast=False)

    def read(self) -> Any:
        if not self._is_jax:
            return self._holder.value
        if (argument := _keras.argument_for(self)) is not None:
            return keras.ops.convert_to_tensor(argument)
        # A reference slows each call of a step, and can't be part of a sharded loop. So a model
        # that reads this while it builds gets it as an argument in its steps.
        if (model := _keras.calling_trainer()) is not None:
            _keras.add_step_argument(model, self)
        return self._holder[...]

    def write(self, value: np.ndarray) -> None:
        self.value = value
        if self._is_jax:
            self._holder[...] = value
        else:
            self._holder.assign(value)


def _on_all_devices(value: np.ndarray) -> Any:
    """Replicates a value. `device_put` would take a NaN for a difference between processes."""
    import jax

    if (engine := keras.distribution.distribution()) is None:
        return jax.numpy.asarray(value)
    layout = keras.distribution.TensorLayout([], engine.device_mesh).backend_layout
    return jax.make_array_from_callback(value.shape, layout, lambda index: value[index])
