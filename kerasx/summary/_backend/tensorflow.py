"""TensorFlow hands values over by a Python op, and under XLA only as a function's results."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from kerasx._fit._hooks import Function
from kerasx.summary._backend.base import Outlet
from kerasx.summary._encoding import Series, Summary
from kerasx.summary._native import Catcher

_OUTPUT = "kerasx summary"


class BackendOutlet(Outlet):
    def __init__(self) -> None:
        super().__init__()
        self._is_xla = False
        self._step_graph: Any = None
        self._outputs: dict[str, Any] = {}
        self._output_series: dict[str, Series] = {}
        self._catcher = Catcher()

    def begin(self, model: keras.Model) -> None:
        super().begin(model)
        self._is_xla = self.is_traced and bool(model.jit_compile)

    def send(self, series: Series, value: Any) -> None:
        replica = tf.distribute.get_replica_context()
        if not self._is_xla:
            if replica is None or tf.get_static_value(replica.replica_id_in_sync_group) == 0:
                tf.numpy_function(functools.partial(self._keep, series), [value], [])
        elif tf.compat.v1.get_default_graph() is self._step_graph:
            key = f"{_OUTPUT} {series}"
            self._output_series[key], self._outputs[key] = series, tf.convert_to_tensor(value)
        else:
            self._warn_once(
                f"The summary {series.tag!r} is not written: under TensorFlow's XLA it can't be in "
                "a loop, a branch or a nested `tf.function`. Compile with `jit_compile=False`."
            )

    def calling(
        self, function: Function, is_recording: bool, has_run: bool
    ) -> contextlib.AbstractContextManager[Any]:
        # A traced step has no more use for the catcher, and leaving the catcher costs a flush.
        if self.is_traced and has_run and not is_recording:
            return contextlib.nullcontext()
        return self._catcher.as_default(functools.partial(self._hear_native, is_recording))

    def recorded(self, step: Function) -> Function:
        def recorded_step(*arguments: Any) -> Any:
            if not self._is_xla:
                return step(*arguments)
            self._step_graph, self._outputs = tf.compat.v1.get_default_graph(), {}
            logs = step(*arguments)
            return {**logs, **self._outputs} if self._outputs else logs

        return recorded_step

    def receive(self, result: Any, unsent: set[Series]) -> None:
        for key in self._output_series.keys() & result:
            self._keep(self._output_series[key], result.pop(key))
        for series in unsent:
            self._warn_once(
                f"The summary {series.tag!r} is not written: it is in a `tf.function` of your "
                "own, which keeps its first trace. Take the decorator off."
            )

    def collect(self) -> list[tuple[int, Summary]]:
        events = self._catcher.events() if self.has_native else []
        last = {event.summary.value[0].tag: event for event in events if not event.graph_def}
        return super().collect() + [(event.step, event.summary) for event in last.values()]

    def _hear_native(self, is_recording: bool) -> bool:
        if self._is_xla:
            self._warn_once(
                "`tf.summary` writes nothing under XLA. Use `kerasx.summary`, or compile with "
                "`jit_compile=False`."
            )
            return False
        self.has_native = True
        return is_recording
