"""The few operations that the image functions are written in, from each of the three libraries.

`keras.ops` won't do, as a `tf.data` pipeline runs TensorFlow whatever the backend is.
"""

import importlib
import sys
from typing import Any

import keras


def ops_for(*arguments: Any) -> Any:
    """TensorFlow's within its graphs and for its tensors, and otherwise the backend's."""
    tf, library = sys.modules.get("tensorflow"), keras.backend.backend()
    if tf and (not tf.executing_eagerly() or any(map(tf.is_tensor, keras.tree.flatten(arguments)))):
        library = "tensorflow"
    return importlib.import_module(f"{__name__}.{library}")
