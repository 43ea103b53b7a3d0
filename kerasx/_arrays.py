"""NumPy views of the backends' tensors."""

from typing import Any

import keras
import numpy as np


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | keras.Variable) or keras.ops.is_tensor(value)


def view(value: Any) -> np.ndarray:
    """A tensor's or variable's value, without a copy where it is in host memory.

    The view is good only until the next training step.
    """
    if isinstance(value, keras.Variable):
        value = value.value
    if isinstance(value, np.ndarray):
        return value
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        value = tf.convert_to_tensor(value)
    elif keras.backend.backend() == "torch":
        value = value.detach().cpu()
    if "bfloat16" in str(value.dtype):
        return keras.ops.convert_to_numpy(value)
    return np.asarray(value)
