"""TensorBoard on the run's clock."""

import os
import time
import uuid
import weakref
from typing import Any, Literal

import keras

from kerasx import _keras
from kerasx._fit._callback import FitCallback
from kerasx._fit._clock import clock_of
from kerasx._fit._hooks import Function, Logs
from kerasx._keras._tensorboard import has_tensorflow
from kerasx._messages import check_int, warn
from kerasx._model import _processes
from kerasx._state import _tracking
from kerasx._state._attributes import Attributes
from kerasx.callbacks import _settings
from kerasx.callbacks.model_checkpoint import ModelCheckpoint
from kerasx.summary import _encoding, _weights
from kerasx.summary._encoding import Summary
from kerasx.summary._event_files import Moment
from kerasx.summary._log import TRAIN, VALIDATION, Log
from kerasx.summary._recorder import Recorder

# Each model has here the name of its last event files, and the step and epoch they reach.
_logged: weakref.WeakKeyDictionary[keras.Model, tuple[str, Moment]] = weakref.WeakKeyDictionary()


class TensorBoard(FitCallback, _keras.RedirectedTensorBoard):
    """Keras's `TensorBoard`, with steps that follow the run across `fit` calls and restarts.

    It also writes the summaries of layers, losses and steps, the learning rates, loss scales and
    loss weights, and `ModelCheckpoint`'s `metadata`. `TensorBoardFix` is another name for it.

    Examples:
        >>> board = kerasx.callbacks.TensorBoard("logs", update_freq=2)
        >>> model.fit(x, y, callbacks=[board], verbose=0).epoch
        [0]

    Args:
        log_dir: The folder that gets `train/` and `validation/`.
        histogram_freq: Epochs between histograms of the weights; 0 for none.
        write_graph: Whether to write the graph of a functional or sequential model.
        write_images: Whether pictures of the weights go with their histograms.
        write_steps_per_second: Whether to log the speed.
        update_freq: Steps between batch summaries, or `"batch"` for 1. With `"epoch"`, layers'
            summaries are written once in an epoch, and the batches' logs not at all.
        profile_batch: A batch of this `fit` to profile, or the first and last of several.
        embeddings_freq: Epochs between saves for the embedding projector; 0 for none.
        embeddings_metadata: A file of labels for the projector, or a dict of them by layer name.
    """

    _PLUMBING = (
        *FitCallback._PLUMBING,
        *("_attributes", "_clock", "_is_in_fit", "_is_restored", "_log", "_recorder", "_state"),
        *("_batches", "_epoch", "_epoch_start", "_execution_start", "_is_logging", "_speed"),
        *("_evaluated", "_prefix", "_step_before", "_undo_test_step"),
    )

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: Literal["epoch", "batch"] | int = "epoch",
        profile_batch: int | str | tuple[int, int] = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: str | dict[str, str] | None = None,
    ) -> None:
        if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
            raise ValueError(f"`log_dir` must be a path. Received: log_dir={log_dir!r}")
        _settings.check_update_freq(update_freq)
        if profile_batch and keras.backend.backend() == "torch":
            warn("Keras can't profile on PyTorch, so `profile_batch` has no effect.")
            profile_batch = 0
        super().__init__(
            os.fspath(log_dir),
            check_int("histogram_freq", int(histogram_freq or 0), minimum=0),
            write_graph,
            write_images,
            write_steps_per_second,
            update_freq,
            profile_batch,
            check_int("embeddings_freq", int(embeddings_freq or 0), minimum=0),
            embeddings_metadata,
        )
        self._log: Log | None = None
        self._is_in_fit = False
        self._state = _new_state()
        # This saves the attributes of Keras's class, and of a subclass.
        self._attributes: Attributes | None = None
        self._undo_test_step: _keras.Undo | None = None

    @property
    def unsaved(self) -> dict[str, bool]:
        return self._attributes.unsaved if self._attributes else {}

    def state_dict(self) -> dict[str, Any]:
        if self._log:
            self._log.flush()
        return {**self._state, "attributes": self._attributes and self._attributes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._attributes and state.get("attributes"):
            self._attributes.load_state_dict(state["attributes"])
        if not (self._log and self._log.is_open):
            self._state, self._is_restored = {name: state[name] for name in self._state}, True

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        for name in ("train_function", "test_function"):
            # A model gets these functions only when it is compiled.
            if function := getattr(model, name, None):
                Recorder.of(function, may_be_traced=True)

    def __getstate__(self) -> dict[str, Any]:
        of_one_fit = dict.fromkeys(("_attributes", "_log", "_recorder", "_undo_test_step"))
        return {**super().__getstate__(), **of_one_fit, "_is_in_fit": False}

    @property
    def log(self) -> Log:
        assert self._log
        return self._log

    @property
    def _boards(self) -> list["TensorBoard"]:
        """The TensorBoard callbacks of this `fit` or `evaluate`. The first runs all steps."""
        listed = self._fit.callbacks if self._is_in_fit else self._relay.members
        return [each for each in listed if isinstance(each, TensorBoard)] or [self]

    def _start_log(self, is_own_loop: bool = False) -> None:
        if self._log:
            self._finish()
        self._clock = clock_of(self.model)
        self._is_restored, self._state = False, _new_state()
        # This has the last evaluation for each prefix.
        self._evaluated: dict[str, tuple[int, Logs]] = {}
        self._log = Log(self.folders(), self._clock, id(self._relay), is_own_loop)

    def native_writer(self, folder: str) -> Any:
        return self._log.native_writer(folder) if self._log and has_tensorflow() else None

    def _iterations(self) -> int:
        """The optimizer's count, as in Keras, unless it has skipped batches or begun anew."""
        counter = getattr(getattr(self.model, "optimizer", None), "iterations", None)
        count = 0 if counter is None else int(keras.ops.convert_to_numpy(counter))
        return max(count, self._clock.step)

    # Training

    def _kerasx_prepare(self) -> None:
        self._start_log(is_own_loop=not self._fit.running)
        self._is_in_fit, self._batches, self._step_before = True, 0, self._clock.step
        self._epoch, self._epoch_start = 0, (time.perf_counter(), 0)
        self._recorder: Recorder | None = None
        self._execution_start = time.perf_counter()
        self.set_train_step(self._clock.step)
        by_batch = [each for each in self._boards if each.update_freq != "epoch"]
        if by_batch[:1] == [self] and has_tensorflow():
            self.log.catch_native()

    def _kerasx_restore(self) -> None:
        if self._fit.running:  # A script's own loop is never resumed.
            self._attributes = Attributes(self, _tracking.ids_in(self._fit.model))
            self._attributes.begin()

    def _kerasx_ready(self) -> None:
        self.set_train_step(self._clock.step)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._epoch_start = epoch, (time.perf_counter(), self._batches)
        self.log.move(steps_ahead=1)

    def _kerasx_batch_begin(self) -> None:
        self._open()
        self.log.move(steps_ahead=1)
        self.set_train_step(self._clock.step + 1)
        if _processes.is_chief():
            most = self._fit.model.steps_per_execution if self._fit.running else 1
            self.begin_profile(self._batches + 1, self._batches + most)
        self._execution_start = time.perf_counter()

    def _kerasx_wrap_step(self, function: Function) -> Function:
        model, clock = self._fit.model, self._fit.clock
        most = model.steps_per_execution
        self._execution_start = time.perf_counter()
        if self is self._boards[0]:
            record = any(board._is_due(clock.step, clock.batch, most) for board in self._boards)
            self._recorder = Recorder.of(function)
            function = self._recorder.ready(model, "train", function, record)
        return self.log.in_step(self._is_due(clock.step, clock.batch, most))(function)

    def _is_due(self, step: int, batch: int, count: int) -> bool:
        """Whether to log the `count` batches after `step` of the run and `batch` of the epoch."""
        if self.update_freq != "epoch":
            return (step + count) // self.update_freq > step // self.update_freq
        length = self._fit.steps
        return batch + count >= length if length else batch == 0

    def _kerasx_stepped(self) -> None:
        self._open()  # A script's own loop may leave out the hooks that begin a batch.
        fit, count = self._fit, self._fit.executed
        self._batches += count
        self._speed = count / (time.perf_counter() - self._execution_start)
        self.end_profile(self._batches)
        self.log.end_step()
        self.set_train_step(fit.clock.step)
        self._is_logging = self._is_due(fit.clock.step - count, fit.clock.batch - count, count)
        recorder = self._boards[0]._recorder
        for step, summary in recorder.summaries() if recorder and self._is_logging else ():
            self.log.write(summary, step)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        if self._is_logging and self.update_freq != "epoch":
            own = {name: value for name, value in logs.items() if name not in self._fit.measured}
            self.log.scalars("batch_%s", own | self.read_settings() | self._speed_logs(self._speed))

    def _kerasx_batches_end(self) -> None:
        self._open()
        self.log.move(epochs_ahead=1)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._open()
        if not self.log.is_open:
            return
        epoch += self._state["epoch_offset"]
        self.log_epoch(epoch, logs or {})
        if _processes.is_chief():
            with _processes.alone():
                self.log_weights(epoch)
        self.log.flush()
        done = Moment(self._clock.step, epoch + (not self._fit.is_paused))
        _logged[self._fit.model] = self._state["run"], done

    def _kerasx_after_epoch(self) -> None:
        self.log.flush()  # A subclass may have written after `on_epoch_end` here.

    def on_train_end(self, logs: Logs | None = None) -> None:
        """It stays open for the summaries of the callbacks that are listed later."""
        if self._is_restored and not self.log.is_open:
            epoch = self._clock.epoch + self._state["epoch_offset"]
            _logged[self._fit.model] = self._state["run"], Moment(self._clock.step, epoch)

    def _kerasx_close(self) -> None:
        self._is_in_fit = False
        self._finish()

    def _open(self) -> None:
        """Opens the log at the first batch, when the clock is final and there is work to do."""
        log, model, clock, state = self.log, self._fit.model, self._fit.clock, self._state
        if log.is_open or self._fit.is_finished:
            return
        is_untold = not clock.step and self._epoch > 0
        if is_untold and log.has_events():
            warn(
                f"This `fit` starts at epoch {self._epoch}, but its steps in {self.log_dir!r} "
                "start at 1. They go on across a restart only with kerasx's ModelCheckpoint."
            )
        elif self._step_before and not clock.step and log.has_events():
            warn(
                "A new `filepath` starts the steps anew, so TensorBoard will hide what "
                f"{self.log_dir!r} holds. Give each phase of training its own `log_dir`."
            )
        run, logged = _logged.get(model, ("", None))
        if not self._is_restored and logged and clock.step >= logged.step:
            # A later `fit` may number its epochs anew. Each attempt at it must get one name.
            state["epoch_offset"] = max(logged.epoch - self._epoch, 0)
            state["run"] = f"kerasx-{uuid.uuid5(uuid.NAMESPACE_OID, f'{run} {logged}').hex[:12]}"
        log.open(
            state["run"], {} if is_untold else {TRAIN: clock.step, VALIDATION: self._iterations()}
        )
        if not self._is_restored and self.write_graph and _keras.is_graph(model):
            self._write_graph()
        checkpoints = self._fit.find(ModelCheckpoint)
        metadata = next((each.metadata for each in checkpoints if each.metadata is not None), None)
        if metadata not in (None, state["metadata"]):
            state["metadata"] = metadata
            log.write(_encoding.json_text("metadata", metadata))
        if _processes.is_chief():
            self.configure_projector()

    def _kerasx_write_text(self, tag: str, content: Any, step: int) -> None:
        self._open()
        self.log.write(_encoding.json_text(tag, content), step)

    def _write_graph(self) -> None:
        try:
            self.log.write(_encoding.model_graph(self._fit.model.to_json()), step=0)
        except Exception as error:  # Any layer's `get_config` may fail, in any way.
            warn(f"TensorBoard gets no graph, as the model has no JSON: {error}")

    def read_settings(self) -> Logs:
        return _settings.read(self._fit.model, self._clock.step)

    def _speed_logs(self, speed: float) -> Logs:
        return {"steps_per_second": speed} if self.write_steps_per_second else {}

    def write_epoch_logs(self, epoch: int, training: Logs, validation: Logs) -> None:
        start, batches = self._epoch_start
        speed = (self._batches - batches) / (time.perf_counter() - start)
        self.log.scalars("epoch_%s", {**training, **self._speed_logs(speed)}, epoch)
        self.log.scalars("epoch_%s", validation, epoch, VALIDATION)

    def write_weights(self, epoch: int) -> None:
        for summary in _weights.summaries(self.model, self.write_images):
            self.log.write(summary, epoch, TRAIN)

    def _finish(self) -> None:
        self._end_test_step()
        self.end_profile()
        if self._log:
            self._log.close()
        self._log = self._attributes = None
        self.close_writers()

    # Evaluation

    def on_test_begin(self, logs: Logs | None = None, prefix: str = "") -> None:
        self._prefix = prefix
        if self._is_in_fit:
            self._open()
        else:
            self._start_log()
            self.log.open(self._state["run"], last_steps={})
        self.log.use_folder(VALIDATION)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.count_test_batch()
        self._end_test_step()
        model = _keras.plain_model(self)
        # There is no function if the script's own loop calls these hooks.
        if self is not self._boards[0] or not getattr(model, "test_function", None):
            return
        recorder = Recorder.of(model.test_function)
        function = recorder.ready(model, "test", model.test_function, record=batch == 0)

        def call(*arguments: Any) -> Any:
            self._end_test_step()
            with self.log.in_step(is_logged=batch == 0):
                result = function(*arguments)
            for board in self._boards:
                board._write_test_summaries(recorder.summaries())
            return result

        self._undo_test_step = _keras.shadow(model, "test_function", call)

    def _end_test_step(self) -> None:
        """Gives the model its test function back, which a script's own loop may never call."""
        if self._undo_test_step:
            self._undo_test_step()
            self._undo_test_step = None

    def _write_test_summaries(self, summaries: list[tuple[int, Summary]]) -> None:
        if self._evaluated.get(self._prefix, [None])[0] != self._clock.step:
            for step, summary in summaries:
                self.log.write(_encoding.prefixed(self._prefix, summary), step)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._end_test_step()
        named = {self._prefix + name: value for name, value in (logs or {}).items()}
        evaluation = (self._clock.step, named)
        if evaluation != self._evaluated.get(self._prefix):  # EvaluateEvery may have come first.
            self.log.scalars("evaluation_%s_vs_iterations", named, self._iterations(), VALIDATION)
        self._evaluated[self._prefix] = evaluation
        self.log.use_folder(TRAIN)
        if not self._is_in_fit:
            self._finish()


TensorBoardFix = TensorBoard


def _new_state() -> dict[str, Any]:
    return {"run": f"kerasx-{uuid.uuid4().hex[:12]}", "epoch_offset": 0, "metadata": None}
