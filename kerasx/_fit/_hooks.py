"""The moments of a `fit` that Keras's own hooks don't show, in the order in which they come."""

from collections.abc import Callable
from typing import Any

Logs = dict[str, Any]
Function = Callable[..., Any]


class Hooks:
    """None of these depends on a callback's place in the list, and all run on the main thread."""

    def _prepare(self) -> None:
        """Comes before every `on_train_begin`, so an error here has changed nothing."""

    def _restore(self) -> None:
        """Comes after every `on_train_begin`, in which callbacks reset themselves."""

    def _ready(self) -> None:
        """The run is restored."""

    def _epoch_begun(self) -> None:
        """Comes after every `on_epoch_begin`."""

    def _batch_begin(self) -> None:
        """Comes before every `on_train_batch_begin`."""

    def _wrap_step(self, function: Function) -> Function:
        """Returns what is called in place of the train function, this once."""
        return function

    def _stepped(self) -> None:
        """The clock has moved. On JAX, the variables can't be read until they are synced."""

    def _measure(self) -> Logs:
        """Returns what to add to the batch's logs."""
        return {}

    def _wants_logs(self) -> bool:
        """Whether this batch's `on_train_batch_end` must be called before the next step."""
        return False

    def _after_batch(self) -> None:
        """Comes after every `on_train_batch_end` that isn't deferred."""

    def _batches_end(self) -> None:
        """The epoch has no more batches, or was stopped."""

    def _pause(self) -> None:
        """Training was stopped within an epoch. Keras will still validate and end that epoch."""

    def _before_validation(self) -> None: ...

    def _summarize(self, logs: Logs) -> None:
        """Adds to an epoch's logs, before the clock moves and any `on_epoch_end` reads them."""

    def _after_epoch(self) -> None:
        """Comes after every `on_epoch_end`."""

    def _after_training(self) -> None:
        """Comes after every `on_train_end`."""

    def _close(self) -> None:
        """The `fit` has ended, or has raised."""
