"""Keras's callbacks, and the list that calls them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.utils import file_utils, io_utils, python_utils

from kerasx._keras._checks import checked, shadow
from kerasx._keras._versions import renamed

print_message: Callable[[str], None] = io_utils.print_msg
plain_logs: Callable[[Any], dict[str, Any]] = python_utils.pythonify_logs
open_file: Callable[[str, str], Any] = file_utils.File
is_remote: Callable[[str], bool] = file_utils.is_remote_path
file_exists: Callable[[str], bool] = file_utils.exists

# `min_delta` is listed because it gets its sign at the first use.
_MONITORING = {"monitor_op", "min_delta"}
# These attributes change during a `fit`, but each process sets them up for itself. If Keras renames
# one, it is saved like any other attribute, or is reported as unsaved.
_PLUMBING: dict[type, set[str]] = {
    keras.callbacks.Callback: {"params", "_model"},
    keras.callbacks.EarlyStopping: _MONITORING,
    keras.callbacks.ModelCheckpoint: _MONITORING,
    keras.callbacks.ReduceLROnPlateau: _MONITORING,
    keras.callbacks.CSVLogger: {"csv_file", "writer", "keys", "append_header"},
    keras.callbacks.TensorBoard: {
        "_batch_start_time",
        "_batch_trace_context",
        "_epoch_start_time",
        "_is_tracing",
        "_prev_summary_state",
        "_profiler_started",
        "_should_trace",
        "_summary_module",
        "_writers",
    },
}


def plumbing(owner: object) -> set[str]:
    return {name for kind, names in _PLUMBING.items() if isinstance(owner, kind) for name in names}


@checked
def plain_model(callback: keras.callbacks.Callback) -> keras.Model:
    """Returns the callback's model. On JAX, reading `callback.model` would sync all variables."""
    return callback._model


def implements(callback: object, hook: str) -> bool:
    """Returns whether a callback overrides a hook, under its current or its older name.

    Keras's batch hooks for training pass the call on to their older names.
    """
    names = {hook, hook.replace("train_batch", "batch")}
    return any(
        getattr(getattr(callback, name, None), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for name in names
    )


@checked
def infer_mode(model: keras.Model, monitor: str) -> str | None:
    """Whether Keras takes "min" or "max" of a logged value for the best, if it knows."""
    callback = keras.callbacks.EarlyStopping(monitor)
    callback.set_model(model)
    try:
        callback._set_monitor_op()
    except ValueError:
        return None
    return "min" if callback.monitor_op is keras.ops.less else "max"


@checked
def defers_batches(callbacks: keras.callbacks.CallbackList) -> bool:
    """Whether the list calls `on_train_batch_end` in a thread, while the next step is taken."""
    return callbacks._async_train


@contextlib.contextmanager
def without_deferring(callbacks: keras.callbacks.CallbackList) -> Iterator[None]:
    wait_for_deferred(callbacks)
    undo = shadow(callbacks, "_async_train", False)
    try:
        yield
    finally:
        undo()


def wait_for_deferred(callbacks: keras.callbacks.CallbackList) -> None:
    renamed(callbacks, "_flush_futures", "_clear_futures")()
