"""JAX hands values over by a callback."""

import contextlib
import functools
from typing import Any

import jax
import keras

from kerasx._fit._hooks import Function
from kerasx.summary._backend.base import Outlet
from kerasx.summary._encoding import Series, Summary

# The context is part of the key of JAX's traces, so a `jit` within a step is traced for each use.
_context = jax.make_user_context(None)


class BackendOutlet(Outlet):
    def __init__(self) -> None:
        super().__init__()
        self._keys: dict[int, object] = {}

    def send(self, series: Series, value: Any) -> None:
        # JAX can't order callbacks across several devices.
        is_alone = keras.distribution.distribution() is None
        jax.debug.callback(functools.partial(self._keep, series), value, ordered=is_alone)

    def calling(
        self, function: Function, is_recording: bool, has_run: bool
    ) -> contextlib.AbstractContextManager[Any]:
        return _context(self._keys.setdefault(id(function), object()))

    def collect(self) -> list[tuple[int, Summary]]:
        jax.effects_barrier()
        return super().collect()
