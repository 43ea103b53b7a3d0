"""Keras's `TensorBoard`, with its writing redirected."""

import copy
import io
import math
from typing import Any

import keras
from keras.src import backend
from keras.src.utils import file_utils

from kerasx._keras._checks import require


class RedirectedTensorBoard(keras.callbacks.TensorBoard):
    """Keras's arguments, profiler and views of the weights, without its writers and its hooks."""

    _train_writer = io.BytesIO()  # It is only flushed.
    _batch_trace_context: Any

    set_model = keras.callbacks.Callback.set_model
    on_train_begin = keras.callbacks.Callback.on_train_begin
    on_train_batch_begin = keras.callbacks.Callback.on_train_batch_begin
    on_predict_end = keras.callbacks.Callback.on_predict_end

    def write_weight(self, kind: str, tag: str, value: Any, epoch: int) -> None:
        raise NotImplementedError

    def _write_histogram(self, writer: Any, name: str, value: Any, step: int) -> None:
        self.write_weight("histogram", name, value, step)

    def _write_image(self, writer: Any, name: str, value: Any, step: int) -> None:
        self.write_weight("image", name, value[:3], step)

    def begin_weight_logs(self) -> None:
        require(keras.callbacks.TensorBoard, "_write_histogram", "_write_image")
        self._log_write_dir = self.log_dir
        if self.embeddings_freq:
            if not file_utils.exists(folder := f"{self.log_dir}/train"):
                file_utils.makedirs(folder)
            metadata = copy.copy(self.embeddings_metadata)  # Keras empties it.
            self._configure_embeddings()
            self.embeddings_metadata: Any = metadata

    def log_weights(self, epoch: int) -> None:
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            self._log_weights(epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            self._log_embeddings(epoch)

    def begin_profile(self, first: int, last: int) -> None:
        """Before an execution of the batches `first` to `last`."""
        if self._should_trace and first <= self._stop_batch and last >= self._start_batch:
            self._start_profiler(f"{self.log_dir}/train")
            if self._profiler_started:
                self._batch_trace_context = backend.tensorboard.start_batch_trace(first)

    def end_profile(self, batches_done: float = math.inf) -> None:
        if self._batch_trace_context is not None:
            backend.tensorboard.stop_batch_trace(self._batch_trace_context)
            self._batch_trace_context = None
        if batches_done >= self._stop_batch:
            self._stop_profiler()
