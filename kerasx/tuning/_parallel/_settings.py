"""What a script may have set for its whole process, and a worker must set too."""

import linecache
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from kerasx._keras import _tf_sending

_OF_JAX = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")


def as_calls() -> list[Callable[[], object]]:
    registered = keras.saving.get_custom_objects().items()
    own = {name: each for name, each in registered if not name.startswith("kerasx")}
    # A notebook's cells have no files, and TensorFlow's AutoGraph reads a function's source.
    cells = {name: n for name, n in linecache.cache.items() if len(n) > 1 and n[1] is None}
    calls: list[Callable[[], object]] = [
        partial(keras.config.set_floatx, keras.config.floatx()),
        partial(keras.config.set_epsilon, keras.config.epsilon()),
        partial(keras.config.set_image_data_format, keras.config.image_data_format()),
        partial(_register, own, cells),
    ]
    if (tf := sys.modules.get("tensorflow")) and _tf_sending.is_deterministic():
        calls.append(tf.config.experimental.enable_op_determinism)
    if jax := sys.modules.get("jax"):
        calls += [partial(_set_in_jax, name, getattr(jax.config, name)) for name in _OF_JAX]
    if torch := sys.modules.get("torch"):
        calls.append(partial(torch.set_default_dtype, torch.get_default_dtype()))
        precision = torch.get_float32_matmul_precision()
        calls.append(partial(torch.set_float32_matmul_precision, precision))
        if torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            calls.append(partial(torch.use_deterministic_algorithms, True, warn_only=warn_only))
    return calls


def _register(custom_objects: dict[str, Any], cells: dict[str, Any]) -> None:
    keras.saving.get_custom_objects().update(custom_objects)
    linecache.cache.update(cells)


def _set_in_jax(name: str, value: Any) -> None:
    import jax

    jax.config.update(name, value)
