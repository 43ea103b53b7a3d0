"""tqdm's Keras callback, with the arguments and the looks of addons'."""

from typing import Any

import keras
import numpy as np

from kerasx._fit._hooks import Logs
from kerasx._messages import check_positive


class TQDMProgressBar(keras.callbacks.Callback):
    """Shows a bar for the epochs, and one for the batches of an epoch or of `evaluate`.

    Examples:
        >>> bars = tfa.callbacks.TQDMProgressBar(show_epoch_progress=False)
        >>> model.fit(x, y, verbose=0, callbacks=[bars]).epoch
        [0]

    Args:
        metrics_separator: The text between two logs.
        overall_bar_format: tqdm's `bar_format` for the epochs.
        epoch_bar_format: tqdm's `bar_format` for the batches. Its `desc` has the logs.
        metrics_format: The format of a log's `name` and `value`.
        update_per_second: How often a bar is drawn at most.
        leave_epoch_progress: Whether a bar of batches stays when it is full.
        leave_overall_progress: Whether the bar of epochs does.
        show_epoch_progress: Whether there are bars of batches.
        show_overall_progress: Whether there is a bar of epochs.
    """

    def __init__(
        self,
        metrics_separator: str = " - ",
        overall_bar_format: str = "{l_bar}{bar} {n_fmt}/{total_fmt} ETA: {remaining}s,  "
        "{rate_fmt}{postfix}",
        epoch_bar_format: str = "{n_fmt}/{total_fmt}{bar} ETA: {remaining}s - {desc}",
        metrics_format: str = "{name}: {value:0.4f}",
        update_per_second: float = 10,
        leave_epoch_progress: bool = True,
        leave_overall_progress: bool = True,
        show_epoch_progress: bool = True,
        show_overall_progress: bool = True,
    ) -> None:
        super().__init__()
        self.metrics_separator, self.metrics_format = metrics_separator, metrics_format
        self.overall_bar_format, self.epoch_bar_format = overall_bar_format, epoch_bar_format
        self.update_interval = 1 / check_positive("update_per_second", update_per_second)
        self.leave_epoch_progress = leave_epoch_progress
        self.leave_overall_progress = leave_overall_progress
        self.show_epoch_progress = show_epoch_progress
        self.show_overall_progress = show_overall_progress
        self.overall_progress_tqdm: Any = None
        self.epoch_progress_tqdm: Any = None
        self._bars: Any = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        from tqdm.keras import TqdmCallback  # In a notebook, importing it may print a warning.

        self._bars = TqdmCallback(self.params["epochs"], verbose=2, tqdm_class=self._bar)
        self._bars.set_params(self.params)
        self.overall_progress_tqdm = self._bars.epoch_bar

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.show_epoch_progress:
            self.overall_progress_tqdm.write(f"Epoch {epoch + 1}/{self.params['epochs']}")
        self._bars.on_epoch_begin(epoch)
        self.epoch_progress_tqdm = self._bars.batch_bar

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.show_epoch_progress:
            self.epoch_progress_tqdm.desc = self.format_metrics(logs)
            self.epoch_progress_tqdm.update(batch + 1 - self.epoch_progress_tqdm.n)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._close(logs)
        self._bars.on_epoch_end(epoch)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._bars.on_train_end()
        self._bars = None

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._bars:
            self.epoch_progress_tqdm = self._bar(self.params["steps"], "batch")

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self._bars:
            self.on_train_batch_end(batch, logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        if not self._bars:
            self._close(logs)

    def format_metrics(self, logs: Logs | None = None, factor: float = 1) -> str:
        """Returns the text for some logs. One with several values shows their mean."""
        values = ((name, keras.ops.convert_to_numpy(each)) for name, each in (logs or {}).items())
        return self.metrics_separator.join(
            self.metrics_format.format(name=name, value=np.mean(each) / factor)
            for name, each in values
            if name not in ("batch", "size")
        )

    def state_dict(self) -> dict[str, Any]:
        """The bars belong to the process, and not to the run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _kerasx_settings(self) -> dict[str, Any]:
        return {}

    def _close(self, logs: Logs | None) -> None:
        self.epoch_progress_tqdm.desc = self.format_metrics(logs)
        self.epoch_progress_tqdm.close()

    def _bar(self, total: int | None, unit: str, **_: Any) -> Any:
        from tqdm.auto import tqdm

        is_overall = unit == "epoch"
        return tqdm(
            desc="Training" if is_overall else "",
            total=total,
            unit="epochs" if is_overall else "steps",
            bar_format=self.overall_bar_format if is_overall else self.epoch_bar_format,
            leave=self.leave_overall_progress if is_overall else self.leave_epoch_progress,
            disable=not (self.show_overall_progress if is_overall else self.show_epoch_progress),
            mininterval=self.update_interval,
            dynamic_ncols=True,
        )
