"""Who gets a summary: the step that is running, or else the callback of the `fit`."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _arrays
from kerasx.summary._encoding import Series

Listener = Callable[[Series, Any], None]


@dataclasses.dataclass
class _Seat:
    """A callback's place among the listeners."""

    audience: int
    # This says whether the script calls the hooks itself, so that no step is heard.
    is_own_loop: bool
    warned: set[str] = dataclasses.field(default_factory=set)


# All threads share the listener, as TensorFlow runs each replica's step in its own thread.
_step: Listener | None = None
_callbacks: dict[Listener, _Seat] = {}  # The listeners are in order, oldest first.


def report(series: Series, value: Any) -> None:
    if _step:
        _step(series, value)
        return
    for listener in filter(is_in_audience, _callbacks):
        seat = _callbacks[listener]
        if _keras.is_in_model_call():
            reason = "it is in a layer, and only `fit` and `evaluate` get summaries out of those"
            is_lost = seat.is_own_loop and not _keras.is_inferring_shapes()
        elif is_lost := _is_symbolic(value):
            reason = "it is in a traced function that is no part of the model's steps"
        else:
            listener(series, to_numpy(value))
        if is_lost and series.tag not in seat.warned:
            seat.warned.add(series.tag)
            warn(f"The summary {series.tag!r} is not written: {reason}.")


@contextlib.contextmanager
def in_step(listener: Listener) -> Iterator[None]:
    global _step
    previous, _step = _step, listener
    try:
        yield
    finally:
        _step = previous


@contextlib.contextmanager
def between_steps(listener: Listener, audience: int, is_own_loop: bool) -> Iterator[None]:
    """Registers a listener for the summaries that are made between steps.

    Only the newest `audience` hears. An older one's `fit` is further out, or it has raised.
    """
    _callbacks[listener] = _Seat(audience, is_own_loop)
    try:
        yield
    finally:
        _callbacks.pop(listener, None)


def is_in_audience(listener: Listener) -> bool:
    seat = _callbacks.get(listener)
    return seat is not None and seat.audience == [*_callbacks.values()][-1].audience


def to_numpy(value: Any) -> np.ndarray:
    return np.array(_arrays.view(value) if _arrays.is_array(value) else value)


def _is_symbolic(value: Any) -> bool:
    if keras.backend.backend() == "jax":
        import jax

        if isinstance(value, jax.core.Tracer):
            return True
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.executing_eagerly()
