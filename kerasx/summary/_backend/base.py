"""What a recorder needs from a backend."""

import abc
import contextlib
from typing import Any

import keras

from kerasx._fit._hooks import Function
from kerasx._messages import warn
from kerasx.summary import _encoding, _listening
from kerasx.summary._encoding import Series, Summary
from kerasx.summary._native import UNKNOWN_STEP


class Outlet(abc.ABC):
    """Takes the summaries of one train or test function."""

    def __init__(self) -> None:
        self.is_traced = False
        # This says whether the step calls the backend's own summary functions.
        self.has_native = False
        self._values: dict[Series, Any] = {}
        self._warned: set[str] = set()

    def begin(self, model: keras.Model) -> None:
        """Prepares for a call of the function."""
        self._values, self.is_traced = {}, not model.run_eagerly

    @abc.abstractmethod
    def send(self, series: Series, value: Any) -> None:
        """Takes a value from within the step, perhaps while the step is traced."""

    def calling(
        self, function: Function, is_recording: bool, has_run: bool
    ) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def recorded(self, step: Function) -> Function:
        """Wraps a step for use in the function that records summaries."""
        return lambda *arguments: step(*arguments)

    def receive(self, result: Any, unsent: set[Series]) -> None:  # noqa: B027
        """Takes the result of a call that records. The `unsent` were seen in other calls only."""

    def collect(self) -> list[tuple[int, Summary]]:
        values = self._values.items()
        return [(UNKNOWN_STEP, _encoding.encode(series, value)) for series, value in values]

    def _keep(self, series: Series, value: Any) -> None:
        self._values[series] = _listening.to_numpy(value)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
