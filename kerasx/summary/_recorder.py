"""Gets summaries out of compiled steps.

A step that makes summaries is traced twice: as it is, and with the calls that hand the values over.
So the steps that log nothing pay nothing, and a step without summaries is traced once.
"""

import functools
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit import _executions
from kerasx._fit._executions import Stage
from kerasx._fit._hooks import Function
from kerasx._model import _arrays
from kerasx.summary import _backend, _listening
from kerasx.summary._encoding import Series, Summary


class Recorder:
    """Records the summaries of one train or test function, and ends with that function."""

    def __init__(self) -> None:
        self._outlet = _backend.new_outlet()
        # This says whether the traces are known to pass through the recorder.
        self._is_watching = False
        self._has_run = self._is_recording = False
        self._seen: set[Series] = set()
        self._sent: set[Series] = set()
        self._recording: Function | None = None
        self._summaries: list[tuple[int, Summary]] | None = None

    @classmethod
    def of(cls, function: Any, may_be_traced: bool = False) -> "Recorder":
        if not hasattr(function, "recorder"):
            function.recorder = cls()
            function.recorder._is_watching = not may_be_traced
        return function.recorder

    def ready(self, model: keras.Model, stage: Stage, plain: Function, record: bool) -> Function:
        """The function for one call. If it is to `record`, `summaries` then has what it made."""
        # Unwanted earlier summaries are collected, so that they aren't taken for this call's.
        self.summaries()
        outlet, self._summaries = self._outlet, None
        outlet.begin(model)
        has_none = self._is_watching and self._has_run and not self._has_any
        self._is_recording = record and not (has_none and outlet.is_traced)
        if not (self._is_recording and outlet.is_traced):
            return functools.partial(self._call, plain)
        self._recording = self._recording or _executions.variant(model, stage, outlet.recorded)
        return functools.partial(self._record, model, stage, self._recording)

    def summaries(self) -> list[tuple[int, Summary]]:
        """The last value of each series, with the step that its caller gave, or `UNKNOWN_STEP`."""
        if not (self._is_recording and self._has_any):
            return []
        if self._summaries is None:
            self._summaries = self._outlet.collect()
        return self._summaries

    @property
    def _has_any(self) -> bool:
        return bool(self._seen) or self._outlet.has_native

    def _call(self, function: Function, *arguments: Any) -> Any:
        calling = self._outlet.calling(function, self._is_recording, self._has_run)
        with _listening.in_step(self._hear), calling:
            result = function(*arguments)
        self._has_run = True
        return result

    def _record(self, model: keras.Model, stage: Stage, function: Any, *arguments: Any) -> Any:
        result = self._call(function, *arguments)
        self._is_watching = True
        if not self._has_any:
            function.recorder, self._recording = self, None
            # With no summaries, the recording function is as good as the plain one, and is already
            # compiled.
            setattr(model, f"{stage}_function", function)
        self._outlet.receive(result, self._seen - self._sent)
        return result

    def _hear(self, series: Series, value: Any) -> None:
        if _keras.is_inferring_shapes():
            return
        self._seen.add(series)
        if self._is_recording:
            self._sent.add(series)
            is_tensor = _arrays.is_array(value) and not isinstance(value, keras.Variable)
            self._outlet.send(series, value if is_tensor else keras.ops.convert_to_tensor(value))
