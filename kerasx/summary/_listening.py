"""Who gets a summary: the step that is running, or else the callback of the `fit`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _arrays
from kerasx.summary._encoding import Series

Listener = Callable[[Series, Any], None]

# Not per thread: TensorFlow runs each replica's step in a thread of its own.
_step: Listener | None = None
# Each with its audience, oldest first, and the tags that it has been warned of.
_callbacks: dict[Listener, tuple[int, set[str]]] = {}


def report(series: Series, value: Any) -> None:
    if _step:
        _step(series, value)
    elif _callbacks and not _keras.is_in_model_call():
        for listener in filter(is_in_audience, _callbacks):
            _, warned = _callbacks[listener]
            if not _is_symbolic(value):
                listener(series, to_numpy(value))
            elif series.tag not in warned:
                warned.add(series.tag)
                warn(
                    f"The summary {series.tag!r} is not written: it is in a traced function that "
                    "is no part of the model's steps."
                )


@contextlib.contextmanager
def in_step(listener: Listener) -> Iterator[None]:
    global _step
    previous, _step = _step, listener
    try:
        yield
    finally:
        _step = previous


@contextlib.contextmanager
def between_steps(listener: Listener, audience: int) -> Iterator[None]:
    """Only the newest `audience` hears. An older one's `fit` is further out, or it has raised."""
    _callbacks[listener] = (audience, set())
    try:
        yield
    finally:
        _callbacks.pop(listener, None)


def is_in_audience(listener: Listener) -> bool:
    return listener in _callbacks and _callbacks[listener][0] == [*_callbacks.values()][-1][0]


def to_numpy(value: Any) -> np.ndarray:
    return np.array(_arrays.view(value) if _arrays.is_array(value) else value)


def _is_symbolic(value: Any) -> bool:
    if keras.backend.backend() == "jax":
        import jax

        if isinstance(value, jax.core.Tracer):
            return True
    import tensorflow as tf

    return not tf.executing_eagerly()
