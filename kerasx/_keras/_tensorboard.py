"""Keras's `TensorBoard`, with its writing redirected."""

import copy
import math
from typing import Any

import keras
from keras.src import backend
from keras.src.utils import file_utils
from keras.src.utils.module_utils import tensorflow

from kerasx._keras._checks import assign, require

# Subclasses of Keras's callback use or override these names, so Keras must still have them.
_FOR_SUBCLASSES = (
    "_train_writer",
    "_val_writer",
    "_collect_learning_rate",
    "_log_epoch_metrics",
    "_log_weights",
    "_log_embeddings",
)


def has_tensorflow() -> bool:
    return tensorflow.available


def make_folders(path: str) -> None:
    """Makes a local or remote folder, with its parents, unless it exists."""
    if not file_utils.exists(path):
        file_utils.makedirs(path)


class RedirectedTensorBoard(keras.callbacks.TensorBoard):
    """Keras's arguments, profiler and projector, and the private names that subclasses rely on.

    Its own subclass does the writing, in the methods that raise `NotImplementedError` here.
    """

    _batch_trace_context: Any
    _writers: dict[str, Any]

    on_train_begin = keras.callbacks.Callback.on_train_begin
    on_train_batch_begin = keras.callbacks.Callback.on_train_batch_begin

    def set_model(self, model: keras.Model) -> None:
        require(keras.callbacks.TensorBoard, *_FOR_SUBCLASSES)
        keras.callbacks.Callback.set_model(self, model)
        self._log_write_dir = self.log_dir
        self._train_dir = file_utils.join(self.log_dir, "train")
        self._val_dir = file_utils.join(self.log_dir, "validation")

    def on_predict_end(self, logs: dict[str, Any] | None = None) -> None:
        for writer in self._writers.values():
            writer.flush()

    def folders(self) -> dict[str, str]:
        return {"train": str(self._train_dir), "validation": str(self._val_dir)}

    def set_train_step(self, step: int) -> None:
        assign(self, "_global_train_batch", step)

    def count_test_batch(self) -> None:
        self._global_test_batch += 1

    # Writers

    def native_writer(self, folder: str) -> Any:
        """A writer of `tf.summary`'s for one of the `folders`, or None for Keras's own."""
        raise NotImplementedError

    @property
    def _train_writer(self) -> Any:
        return self.native_writer("train") or super()._train_writer

    @property
    def _val_writer(self) -> Any:
        return self.native_writer("validation") or super()._val_writer

    def close_writers(self) -> None:
        """Closes the writers that Keras or a subclass has made, so the callback can be copied."""
        self._close_writers()
        self._writers, self._summary_module = {}, None

    # The end of an epoch

    def write_epoch_logs(self, epoch: int, training: Any, validation: Any) -> None:
        raise NotImplementedError

    def write_weights(self, epoch: int) -> None:
        raise NotImplementedError

    def read_settings(self) -> dict[str, float]:
        raise NotImplementedError

    def log_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        self._log_epoch_metrics(epoch, logs)

    def log_weights(self, epoch: int) -> None:
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            self._log_weights(epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            self._log_embeddings(epoch)

    def _log_epoch_metrics(self, epoch: int, logs: dict[str, Any] | None) -> None:
        if logs:
            training = {name: logs[name] for name in logs if not name.startswith("val_")}
            validation = {n.removeprefix("val_"): logs[n] for n in logs if n not in training}
            self.write_epoch_logs(epoch, self._collect_learning_rate(training), validation)

    def _collect_learning_rate(self, logs: dict[str, Any]) -> dict[str, Any]:
        logs.update(self.read_settings())
        return logs

    def _log_weights(self, epoch: int) -> None:
        self.write_weights(epoch)

    def configure_projector(self) -> None:
        if self.embeddings_freq:
            make_folders(file_utils.join(self._log_write_dir, "train"))
            # The metadata is copied because Keras empties it.
            metadata = copy.copy(self.embeddings_metadata)
            self._configure_embeddings()
            self.embeddings_metadata: Any = metadata

    # The profiler

    def begin_profile(self, first: int, last: int) -> None:
        """Starts the profiler if it is due in the execution of the batches `first` to `last`."""
        if not (self._should_trace and first <= self._stop_batch and last >= self._start_batch):
            return
        # Keras's trace is the profiler with a record of the graphs, which only TensorFlow has.
        if not has_tensorflow():
            self._start_profiler(self._train_dir)
        elif not self._is_tracing:
            self._start_trace()
        if self._profiler_started:
            self._batch_trace_context = backend.tensorboard.start_batch_trace(first)

    def end_profile(self, batches_done: float = math.inf) -> None:
        if self._batch_trace_context is not None:
            backend.tensorboard.stop_batch_trace(self._batch_trace_context)
            self._batch_trace_context = None
        if batches_done >= self._stop_batch:
            if self._is_tracing:
                self._stop_trace()
            self._stop_profiler()
