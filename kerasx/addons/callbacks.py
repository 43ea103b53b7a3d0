"""The callbacks of tensorflow-addons."""

import datetime
import time
from typing import Any

import keras

from kerasx import _keras
from kerasx._fit._hooks import Logs
from kerasx._messages import check_choice, check_number
from kerasx._model import _processes
from kerasx.addons import _successors
from kerasx.addons._progress_bar import TQDMProgressBar
from kerasx.addons.optimizers import AveragedOptimizerWrapper
from kerasx.callbacks import ModelCheckpoint

__all__ = ["AverageModelCheckpoint", "TQDMProgressBar", "TimeStopping"]

__getattr__ = _successors.explainer(__name__)


class TimeStopping(keras.callbacks.Callback):
    """Ends `fit` after the epoch in which its time has run out.

    A restarted run has the whole time again. `kerasx.callbacks.StopAt` stops within an epoch.

    Examples:
        >>> stop = tfa.callbacks.TimeStopping(seconds=0)
        >>> model.fit(x, y, epochs=5, callbacks=[stop], verbose=0).epoch
        [0]

    Args:
        seconds: Counted from the start of `fit`.
        verbose: 1 to announce the stop.
    """

    is_budget = True  # A run that this callback stops counts as paused, and not as finished.

    def __init__(self, seconds: float = 86400, verbose: int = 0) -> None:
        super().__init__()
        self.seconds = check_number("seconds", seconds, 0)
        self.verbose = verbose
        self.stopped_epoch: int | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.stopping_time, self.stopped_epoch = time.time() + self.seconds, None

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if _processes.largest([time.time() >= self.stopping_time])[0]:
            self.model.stop_training, self.stopped_epoch = True, epoch

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.stopped_epoch is not None and self.verbose:
            budget = datetime.timedelta(seconds=self.seconds)
            _keras.print_message(f"Stopped after epoch {self.stopped_epoch + 1}: {budget} is up.")

    def state_dict(self) -> dict[str, Any]:
        """The timer belongs to the process, and not to the run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class AverageModelCheckpoint(ModelCheckpoint):
    """kerasx's `ModelCheckpoint`, whose Keras files hold the optimizer's averaged weights.

    Examples:
        >>> fresh = keras.models.clone_model(model)
        >>> fresh.compile(tfa.optimizers.MovingAverage("sgd"), "mse")
        >>> save = tfa.callbacks.AverageModelCheckpoint(False, "averaged/model.keras")
        >>> fresh.fit(x, y, callbacks=[save], verbose=0).epoch
        [0]

    Args:
        update_weights: Whether training goes on from the averages after each save.
        filepath: It ends in `.keras`, `.weights.h5` or `.h5`.
        *args: Those of `ModelCheckpoint`, from `monitor` on.
        **kwargs: Those of `ModelCheckpoint`.
    """

    def __init__(self, update_weights: bool, filepath: Any, *args: Any, **kwargs: Any) -> None:
        check_choice("update_weights", update_weights, (True, False))
        if not str(filepath).endswith((".keras", ".h5")):
            raise ValueError(
                "`filepath` must end in `.keras`, `.weights.h5` or `.h5`, for the file that gets "
                f"the averages. Received: filepath={filepath!r}"
            )
        super().__init__(filepath, *args, **kwargs)
        self.update_weights = update_weights

    def _kerasx_prepare(self) -> None:
        self._averager()
        super()._kerasx_prepare()

    def _may_write_late(self) -> bool:
        return False  # A late write would use the state's weights, which are not averaged.

    def _save_model(self, epoch: int, batch: int | None, logs: Logs | None) -> None:
        _keras.sync_state(self.model)
        averager = self._averager()
        if self.update_weights:
            averager.assign_average_vars(self.model.trainable_weights)
            return super()._save_model(epoch, batch, logs)
        trained = [(each, keras.ops.copy(each.value)) for each in self.model.trainable_weights]
        try:
            averager.assign_average_vars(self.model.trainable_weights)
            super()._save_model(epoch, batch, logs)
        finally:
            for variable, value in trained:
                variable.assign(value)

    def _averager(self) -> AveragedOptimizerWrapper:
        optimizer = self.model.optimizer
        while not isinstance(optimizer, AveragedOptimizerWrapper):
            if not hasattr(optimizer, "inner_optimizer"):
                raise TypeError(
                    "AverageModelCheckpoint needs a model that is compiled with `MovingAverage` or "
                    f"`SWA`. Received: optimizer={type(optimizer).__name__}"
                )
            optimizer = optimizer.inner_optimizer
        return optimizer
