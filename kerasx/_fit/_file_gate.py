"""Makes the script's callbacks wait for files that are being written in the background."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import keras
from keras.callbacks import CallbackList, LambdaCallback, SwapEMAWeights

_PURE_MODULES = ("builtins", "math", "time")
_PURE_TYPES = (dict, list, tuple, set, str, int, float)


@dataclasses.dataclass
class FileGate:
    """Makes a callback's hook wait until the files being written are complete.

    Nothing tells which hooks read files, and h5py opens them unseen by Python's audit events.
    So a hook runs freely while it only computes, prints or takes the time. Its first call to any
    other built-in function, which is how all files and other threads are reached, waits. So does
    its first look at the model, whose weights may not have been copied yet.
    """

    is_writing: Callable[[], bool]
    finish: Callable[[], None]

    def call(self, hook: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        # The gate needs Python's profile hook, which a profiler has taken.
        if self.is_writing() and sys.getprofile():
            self.finish()
        if not self.is_writing():
            return hook(*arguments, **keywords)
        with _operators_as_calls():
            sys.setprofile(self._check)
            try:
                hook(*arguments, **keywords)
            finally:
                sys.setprofile(None)

    def _check(self, frame: FrameType, event: str, function: Any) -> None:
        is_impure = event == "c_call" and function is not sys.setprofile and not _is_pure(function)
        if is_impure or frame.f_code is keras.callbacks.Callback.model.fget.__code__:
            sys.setprofile(None)
            self.finish()


def needs_gate(callback: keras.callbacks.Callback) -> bool:
    """Returns whether a callback may run the script's code or change the weights.

    Of Keras's and kerasx's callbacks, two run the script's code and one swaps the weights.
    """
    is_stock = type(callback).__module__.startswith(("keras.", "kerasx."))
    return not is_stock or isinstance(callback, LambdaCallback | CallbackList | SwapEMAWeights)


def _operators_as_calls() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the gate sees PyTorch's operators as function calls.

    On PyTorch, `weight.data *= 2` changes a weight in place, and calls nothing by itself.
    """
    if keras.backend.backend() != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.overrides.BaseTorchFunctionMode()


def _is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        return owner.__name__ in _PURE_MODULES
    return type(owner) in _PURE_TYPES
