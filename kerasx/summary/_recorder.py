"""Gets summaries out of compiled steps.

A step that makes summaries is traced twice: as it is, and with the calls that hand the values over.
So the steps that log nothing pay nothing, and a step without summaries is traced once.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit import _executions
from kerasx._fit._executions import Phase
from kerasx._fit._hooks import Function
from kerasx._messages import warn
from kerasx._model import _arrays
from kerasx.summary import _encoding, _listening
from kerasx.summary._encoding import Series, Summary
from kerasx.summary._native import UNKNOWN_STEP, Catcher

_OUTPUT = "kerasx summary"


@functools.cache
def _jax_context() -> Callable[[object], contextlib.AbstractContextManager[None]]:
    """Part of the key of JAX's traces, so that a `jit` within a step is traced for each use too."""
    import jax

    return jax.make_user_context(None)


class Recorder:
    """Belongs to one train or test function, and ends with it."""

    def __init__(self) -> None:
        self._is_watching = False  # Whether the traces are known to pass through here.
        self._has_run = False
        self._keys: dict[int, object] = {}
        self._seen: set[Series] = set()
        self._recorded_series: set[Series] = set()
        self._has_native = False
        self._recording: Function | None = None
        self._is_recording = False
        self._values: dict[Series, Any] = {}
        self._summaries: list[tuple[int, Summary]] | None = None
        self._warned: set[str] = set()
        self._is_traced = self._is_xla = False
        self._step_graph: Any = None
        self._outputs: dict[str, Any] = {}
        self._output_series: dict[str, Series] = {}
        self._catcher = Catcher() if keras.backend.backend() == "tensorflow" else None

    @classmethod
    def of(cls, function: Any, may_be_traced: bool = False) -> "Recorder":
        if not hasattr(function, "recorder"):
            function.recorder = cls()
            function.recorder._is_watching = not may_be_traced
        return function.recorder

    def ready(self, model: keras.Model, phase: Phase, plain: Function, record: bool) -> Function:
        """The function for one call. If it is to `record`, `summaries` then has what it made."""
        if self._is_recording:
            self.summaries()  # Or those that nobody wanted would be taken for this call's.
        self._values, self._summaries = {}, None
        self._is_traced = keras.backend.backend() != "torch" and not model.run_eagerly
        self._is_xla = self._is_traced and bool(model.jit_compile)
        has_none = self._is_watching and self._has_run and not (self._seen or self._has_native)
        self._is_recording = record and not (has_none and self._is_traced)
        if not (self._is_recording and self._is_traced):
            return functools.partial(self._call, plain)
        self._recording = self._recording or _executions.variant(model, phase, self._recorded)
        return functools.partial(self._record, model, phase, self._recording)

    def _call(self, function: Function, *arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_listening.in_step(self._hear))
            # A traced step has no more use for it, and leaving it costs a flush.
            if self._catcher and (self._is_recording or not (self._is_traced and self._has_run)):
                stack.enter_context(self._catcher.as_default(self._hear_native))
            if keras.backend.backend() == "jax":
                stack.enter_context(_jax_context()(self._keys.setdefault(id(function), object())))
            result = function(*arguments)
        self._has_run = True
        return result

    def _record(self, model: keras.Model, phase: Phase, function: Any, *arguments: Any) -> Any:
        result = self._call(function, *arguments)
        self._is_watching = True
        if not (self._seen or self._has_native):
            function.recorder, self._recording = self, None
            setattr(model, f"{phase}_function", function)  # It is as good, and it is compiled.
        if keras.backend.backend() == "tensorflow":
            for key in self._output_series.keys() & result:
                self._values[self._output_series[key]] = result.pop(key)
            for series in self._seen - self._recorded_series:
                self._warn_once(
                    f"The summary {series.tag!r} is not written: it is in a `tf.function` of your "
                    "own, which keeps its first trace. Take the decorator off."
                )
        return result

    def summaries(self) -> list[tuple[int, Summary]]:
        """The last value of each series, with the step that its caller gave, or `UNKNOWN_STEP`."""
        if not self._is_recording:
            return []
        if self._summaries is None:
            self._summaries = self._collect()
        return self._summaries

    def _collect(self) -> list[tuple[int, Summary]]:
        if self._seen and keras.backend.backend() == "jax":
            import jax

            jax.effects_barrier()
        found = [
            (UNKNOWN_STEP, _encoding.encode(series, _listening.to_numpy(value)))
            for series, value in self._values.items()
        ]
        if self._catcher and self._has_native:
            last = {event.summary.value[0].tag: event for event in self._catcher.events()}
            found += [(event.step, event.summary) for event in last.values()]
        return found

    def _recorded(self, step: Function) -> Function:
        """Nothing leaves TensorFlow's XLA but a function's results, so the values join the logs."""

        def recorded_step(*arguments: Any) -> Any:
            if not (self._catcher and self._is_xla):
                return step(*arguments)
            import tensorflow as tf

            self._step_graph, self._outputs = tf.compat.v1.get_default_graph(), {}
            logs = step(*arguments)
            return {**logs, **self._outputs} if self._outputs else logs

        return recorded_step

    def _hear(self, series: Series, value: Any) -> None:
        if _keras.is_inferring_shapes():
            return
        self._seen.add(series)
        if not self._is_recording:
            return
        self._recorded_series.add(series)
        if not _arrays.is_array(value) or isinstance(value, keras.Variable):
            value = keras.ops.convert_to_tensor(value)
        match keras.backend.backend():
            case "tensorflow":
                self._hear_tensorflow(series, value)
            case "jax":
                import jax

                is_alone = keras.distribution.distribution() is None  # Or it can't be ordered.
                jax.debug.callback(functools.partial(self._keep, series), value, ordered=is_alone)
            case _:
                import torch

                torch.compiler.disable(self._keep)(series, value)

    def _hear_tensorflow(self, series: Series, value: Any) -> None:
        import tensorflow as tf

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

    def _hear_native(self) -> bool:
        if self._is_xla:
            self._warn_once(
                "`tf.summary` writes nothing under XLA. Use `kerasx.summary`, or compile with "
                "`jit_compile=False`."
            )
            return False
        self._has_native = True
        return self._is_recording

    def _keep(self, series: Series, value: Any) -> None:
        self._values[series] = _listening.to_numpy(value)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
