"""The callback that saves a run, and resumes it by itself."""

import numbers
import sys
import weakref
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import keras

from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._fit._watching import awaits_files, runs_script_code
from kerasx._messages import check_choice, check_int, check_positive, warn
from kerasx._resume import _start
from kerasx._resume._destination import Destination, Schedule, infer_mode, is_score
from kerasx._resume._saving import Destinations
from kerasx._state._manifest import Record
from kerasx._storage import _paths
from kerasx._storage._disk import DISK, Limits
from kerasx._storage._paths import AnyPath, Options
from kerasx.callbacks import _checkpoint_arguments
from kerasx.checkpoints._filepath import Filepath, PathLike
from kerasx.data._cycle_feed import CycleFeed


@runtime_checkable
class TrialFolders(Protocol):
    """A callback that says where a `ModelCheckpoint` saves, in a `fit` of a tuner's trial."""

    @property
    def is_first_start(self) -> bool: ...

    resume: Any
    trial_name: str
    hyperparameters: dict[str, Any]

    def filepath_of(self, checkpoint: Any) -> Filepath: ...


@runtime_checkable
class Scorer(Protocol):
    """A callback that adds values to the logs of some batches and epochs only."""

    def may_log(self, name: str) -> bool: ...


class ModelCheckpoint(FitCallback):
    """Keras's `ModelCheckpoint`, and a run that carries on when its script is run again.

    Each save holds the whole state of the run: the model, the other callbacks and the position in
    the data. A script that is started again goes on at the next batch, with the bits that it would
    have had without the stop. An edited script starts a new run, and the earlier one is kept.

    Examples:
        >>> save = kerasx.callbacks.ModelCheckpoint("example/model.keras")
        >>> stop = keras.callbacks.EarlyStopping("loss", patience=5)
        >>> model.fit(x, y, epochs=2, callbacks=[save, stop], verbose=0).epoch
        [0, 1]

    Args:
        filepath: A path that ends in `.keras`, `.weights.h5` or `.h5` gets the files that Keras
            would write, with placeholders such as `{epoch:03d}`, and a folder of states beside
            them. Any other path is a folder for states only, which is faster. Braces in the
            name of a folder that exists are no placeholders. It may be a URL, such as
            `s3://bucket/run/best.keras`.
        monitor: The logged value by which the best is chosen.
        verbose: 1 to announce each save.
        save_best_only: Whether Keras's file is written only for a new best. The state always is.
        save_weights_only: Whether Keras's file holds the weights rather than the model.
        mode: `"min"`, `"max"` or `"auto"`: which `monitor` is better.
        save_freq: `"epoch"`, or a number of batches.
        initial_value_threshold: A value of `monitor` that the first best must beat.
        resume: True goes on with a run that is there, unless the script has been edited, and
            `"always"` even then. False makes a run an error. `"overwrite"` starts afresh, and
            deletes the run once the new one has saved.
        track: What belongs to the run, and `fit` never sees: variables, layers, random generators,
            and anything with `state_dict()` and `load_state_dict(state)`.
        ignore: Callbacks and datasets of the `fit` that are neither saved nor restored.
        force_learning_rate: Whether the run goes on when the script's learning rate is edited.
            That replaces the run's once, and callbacks go on from there.
        max_to_keep: Keeps this many of the newest states and Keras files, and the best. By default,
            two states and the best, and all Keras files. If nothing is monitored, the best state is
            that with the lowest training loss.
        every_n_epochs: Saves after the epochs whose number is a multiple of this.
        every_seconds: Also saves the state when this much time has passed since the last save.
        background: Whether training goes on while a save is written and uploaded.
        metadata: JSON to store with the run. A change on resume is named in a warning.
        every_n_cycles: In `fit_cycles`, takes the place of `every_n_epochs`.
        storage_options: For a URL, the arguments of its fsspec driver, such as keys.
        upload_deadline: The seconds that the last upload may take, counted from a SIGTERM, a Ctrl-C
            or an error.
        outage_limit: The seconds for which failed uploads are tried again, before `fit` raises.
    """

    _PLUMBING = (
        *FitCallback._PLUMBING,
        "_current_epoch",
        "_destination",
        "_first_filepath",
        "_models",
        "_monitor_op",
    )

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Literal["epoch"] | int = "epoch",
        initial_value_threshold: float | None = None,
        *,
        resume: bool | Literal["overwrite", "always"] = True,
        track: Sequence[Any] = (),
        max_to_keep: int | None = None,
        every_n_epochs: int = 1,
        every_seconds: float | None = None,
        background: bool = True,
        metadata: Any = None,
        every_n_cycles: int | None = None,
        ignore: Sequence[Any] = (),
        force_learning_rate: bool = False,
        storage_options: Options = None,
        upload_deadline: float = Limits.deadline,
        outage_limit: float = Limits.outage,
    ) -> None:
        super().__init__()
        self.filepath = _checkpoint_arguments.check_filepath(
            filepath, save_weights_only, storage_options
        )
        self.storage_options = storage_options
        self.upload_deadline = check_positive("upload_deadline", upload_deadline)
        self.outage_limit = check_positive("outage_limit", outage_limit)
        if not isinstance(monitor, str):
            raise ValueError(f"`monitor` must name a logged value. Received: monitor={monitor!r}")
        self.monitor = monitor
        self.verbose = verbose
        self.save_best_only = save_best_only
        self.save_weights_only = save_weights_only
        if mode not in ("auto", "min", "max"):
            # An unknown mode gets only a warning, as it does in Keras.
            warn(
                f'ModelCheckpoint mode {mode!r} is unknown, so "auto" is used. `mode` must be '
                '"auto", "min" or "max".'
            )
        self.mode = mode if mode in ("min", "max") else "auto"
        self.save_freq = _checkpoint_arguments.check_save_freq(save_freq, every_n_epochs)
        if not isinstance(initial_value_threshold, numbers.Real | None):
            raise ValueError(
                "`initial_value_threshold` must be a number. "
                f"Received: initial_value_threshold={initial_value_threshold!r}"
            )
        self.initial_value_threshold: float | None = initial_value_threshold
        check_choice("resume", resume, (True, False, "overwrite", "always"))
        self.resume = resume if isinstance(resume, str) else bool(resume)
        self.track = _checkpoint_arguments.check_track(track, ModelCheckpoint)
        self.max_to_keep = None if max_to_keep is None else check_int("max_to_keep", max_to_keep)
        self.every_n_epochs = check_int("every_n_epochs", every_n_epochs)
        self.every_n_cycles = every_n_cycles
        is_by_cycle = every_n_cycles is not None and check_int("every_n_cycles", every_n_cycles)
        if is_by_cycle and (save_freq, every_n_epochs) != ("epoch", 1):
            raise ValueError(
                "`every_n_cycles` can't go with `save_freq` or `every_n_epochs`. "
                f"Received: save_freq={save_freq!r}, every_n_epochs={every_n_epochs!r}"
            )
        self.every_seconds = every_seconds
        if every_seconds is not None:
            check_positive("every_seconds", every_seconds)
        self.background = background
        self.metadata = _checkpoint_arguments.check_metadata(metadata)
        self.ignore = _checkpoint_arguments.check_list("ignore", ignore)
        check_choice("force_learning_rate", force_learning_rate, (True, False))
        self.force_learning_rate = bool(force_learning_rate)
        self._destination: Destination | None = None
        self._monitor_op: Callable[[Any, Any], Any] | None = None
        self._first_filepath = self.filepath
        self._current_epoch: int | None = None  # The epoch is None outside the epochs of a `fit`.
        # These are the models on which this callback has started a `fit`.
        self._models: weakref.WeakSet[keras.Model] = weakref.WeakSet()

    @property
    def best(self) -> float | None:
        """The best value of `monitor` so far."""
        return self._destination.record.best if self._destination else self.initial_value_threshold

    @best.setter
    def best(self, value: float | None) -> None:
        if self._current_epoch is not None and _as_float(value) not in (None, inf, -inf):
            self.__destination.note_best(
                _as_float(value)
            )  # A subclass has decided on a new best itself.
            return
        self.initial_value_threshold = value
        if self._destination:
            self._destination.record.best = _as_float(value)

    @property
    def monitor_op(self) -> Callable[[Any, Any], Any] | None:
        """Tells whether its first value is better than its second. None if that isn't known."""
        if self._monitor_op:
            return self._monitor_op
        is_inferred = self.mode == "auto" and self.model is not None
        mode = infer_mode(self.model, self.monitor) if is_inferred else self.mode
        return {"min": keras.ops.less, "max": keras.ops.greater}.get(mode or "auto")

    @monitor_op.setter
    def monitor_op(self, is_better: Callable[[Any, Any], Any] | None) -> None:
        # The values lie far apart, as the function may ask for a margin.
        self.mode = "auto" if is_better is None else "min" if is_better(1.0, 1e30) else "max"
        self._monitor_op = is_better

    def saved_epochs(self, model: keras.Model) -> int:
        """The epoch at which a `fit` of `model` would go on, by the names of the files alone."""
        if self.__resume_for(model) in (False, "overwrite"):
            return 0
        return _start.likely_epoch(Filepath(self.filepath, self.storage_options))

    @property
    def async_safe(self) -> bool:
        """Whether Keras may call `on_train_batch_end` in a thread. This class says when not to."""
        hooks = ("on_train_batch_end", "_should_save_on_batch")
        return all(getattr(type(self), n) is getattr(ModelCheckpoint, n) for n in hooks)

    def _kerasx_settings(self) -> dict[str, Any]:
        """These decide what the Keras files hold."""
        names = ("monitor", "mode", "best") if self.save_best_only else ()
        return {name: getattr(self, name) for name in names}

    def _kerasx_prepare(self) -> None:
        fit, self._first_filepath = self._fit, self.filepath
        trial = next(iter(fit.find(TrialFolders)), None)  # type: ignore[type-abstract]
        if not fit.find(Destinations):
            fit.join(Destinations(fit))
            if not fit.running:
                warn(
                    "This ModelCheckpoint isn't called by Keras's `fit`, so it saves but can't "
                    "resume. `kerasx.checkpoints.restore` and `current_epoch` do that by hand."
                )
        [destinations], resume = fit.find(Destinations), self.__resume_for(fit.model)
        at_hand = destinations[0].filepath.storage if destinations else DISK
        # As in Keras, a callback that is used again keeps its best.
        best = self.initial_value_threshold if resume in (False, "overwrite") else self.best
        self._destination = Destination(
            trial.filepath_of(self)
            if trial
            else Filepath(self.filepath, self.storage_options, at_hand),
            self.__schedule(),
            Record(
                self.monitor,
                None if self.mode == "auto" else self.mode,
                self.metadata,
                _as_float(best),
            ),
            resume=trial.resume if trial else resume,
            save_best_only=self.save_best_only,
            weights_only=self.save_weights_only,
            max_to_keep=self.max_to_keep,
            background=self.background and bool(fit.running),
            verbose=self.verbose,
            threshold=_as_float(self.initial_value_threshold),
            limits=Limits(self.outage_limit, self.upload_deadline),
            track=self.track,
            ignore=self.ignore,
            forces_rate=self.force_learning_rate,
            is_trial=trial is not None,
        )
        destinations.append(self._destination)
        self.__follow_own_attributes()
        if trial is None and self.resume in (True, "always"):
            _refuse_stock_tuner(fit.callbacks, self.filepath)
        if trial and trial.is_first_start and trial is not self:
            # The tuner's `overwrite` doesn't delete what lies outside its project.
            self._destination.erase()

    def __resume_for(self, model: keras.Model) -> bool | str:
        """False and `"overwrite"` act on the first `fit` of a model only."""
        return True if model in self._models and self.resume != "always" else self.resume

    def __schedule(self) -> Schedule:
        epochs, source = self.every_n_epochs, self._fit.source
        if self.every_n_cycles:
            if not isinstance(source, CycleFeed):
                raise ValueError("`every_n_cycles` needs `kerasx.fit_cycles`, not `model.fit`.")
            epochs = self.every_n_cycles * source.source.epochs_per_cycle
        if self.save_freq == "epoch":
            return Schedule(None, epochs, self.every_seconds)
        return Schedule(int(self.save_freq), None, self.every_seconds)

    def _kerasx_ready(self) -> None:
        self._models.add(self._fit.model)
        if runs_script_code(self) and (destination := self._destination):
            destination.writer.prepare_for_subclass(destination.record)

    def _kerasx_epoch_begun(self) -> None:
        self._current_epoch = self._fit.clock.epoch

    def __follow_own_attributes(self) -> None:
        """A script or a subclass may set these at any time, as with Keras's class."""
        destination = self.__destination
        destination.save_best_only, destination.verbose = self.save_best_only, self.verbose
        destination.switch_monitor(self.monitor)
        destination.record.mode = destination.record.mode if self.mode == "auto" else self.mode
        names = ("_is_improvement", "monitor_op")
        is_own = any(getattr(type(self), n) is not getattr(ModelCheckpoint, n) for n in names)
        destination.is_improvement = self._is_improvement if is_own or self._monitor_op else None

    def _kerasx_stepped(self) -> None:
        # Keras counts a short last execution as a whole one, and so do its files' names.
        self.__destination.schedule.count_batches(self._fit.model.steps_per_execution)

    def _kerasx_wants_logs(self) -> bool:
        is_save_batch = self._destination and self._destination.schedule.is_save_batch
        return is_save_batch or self.monitor in self._fit.measured

    def _kerasx_close(self) -> None:
        self._current_epoch = None

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        fit, logs = self._fit, logs or {}
        if fit.is_deferring:
            return
        if self._should_save_on_batch(batch):
            self._save_model(epoch=fit.clock.epoch, batch=batch, logs=logs)
        elif self.monitor in fit.measured:
            self.__judge_between_saves(fit.clock.epoch, batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        schedule, fit = self.__destination.schedule, self._fit
        if schedule.is_save_epoch(epoch + 1):
            self._save_model(epoch=epoch, batch=None, logs=logs or {})
        elif schedule.every_n_batches is None:
            self.__judge_between_saves(epoch, None, logs or {})
        # A value that each batch logs is judged only every `save_freq` batches, as in Keras.
        elif self.monitor not in fit.batch_logs:
            self.__judge_between_saves(epoch, fit.last_batch, logs or {})

    def __judge_between_saves(self, epoch: int, batch: int | None, logs: Logs) -> None:
        self.__follow_own_attributes()
        value = self.__destination.monitored(self.model, logs)
        if value is None or not self.__destination.is_better(value):
            return
        if self.save_best_only:
            self._save_model(epoch=epoch, batch=batch, logs=logs)
        else:
            self.__destination.note_best(value)

    # The next five methods keep Keras's signatures, as many subclasses call or replace them.

    def _should_save_on_batch(self, batch: int) -> bool:
        return bool(self._destination and self._destination.schedule.is_save_batch)

    def _is_improvement(self, monitor_value: float, reference_value: float | None) -> bool:
        is_better = self.monitor_op
        return reference_value is None or bool(
            is_better and is_better(monitor_value, reference_value)
        )

    def _get_file_path(self, epoch: int, batch: int | None, logs: Logs | None) -> str:
        filepath = self.__filepath()
        return str(self.__local(filepath.root / filepath.format(_placeholders(epoch, batch, logs))))

    def _should_save_model(
        self, epoch: int, batch: int | None, logs: Logs | None, filepath: str
    ) -> bool:
        logs, destination, values = (
            logs or {},
            self.__destination,
            _placeholders(epoch, batch, logs),
        )
        self.__follow_own_attributes()
        if self.save_best_only and not is_score(logs.get(self.monitor)):
            if self.__is_scored_by_steps(self.monitor):
                return False
            if not self.__is_between_validations(self.monitor, logs):
                warn(
                    f"Can save the best model only with a scalar {self.monitor} in the logs, so "
                    f"this one is saved unless it would replace the best. The logs have: "
                    f"{', '.join(logs)}."
                )
            if self.__filepath().missing(values):
                return False
        path = self.__local(filepath) if self.__filepath().has_keras_files else None
        return destination.judge(self.model, epoch + 1, logs, path)

    def _save_model(self, epoch: int, batch: int | None, logs: Logs | None) -> None:
        destination, filepath = self.__destination, self.__filepath()
        destination.has_news, path = True, self._get_file_path(epoch, batch, logs)
        if not (self._should_save_model(epoch, batch, logs, path) and filepath.has_keras_files):
            return
        values = _placeholders(epoch, batch, logs)
        for name in filepath.missing(values):
            if not (self.__is_scored_by_steps(name) or self.__is_between_validations(name, values)):
                warn(
                    f'`filepath` has the placeholder {{{name}}}, which reads "nan" since it is '
                    f"not among {sorted(values)}. Received: filepath={filepath.text!r}"
                )
        # A subclass may read the file in its next line.
        may_be_late = destination.background and not runs_script_code(self)
        destination.writer.write(
            self.model,
            self.__local(path),
            destination.record,
            self._fit.clock,
            self.save_weights_only,
            may_be_late,
            is_awaited=any(map(awaits_files, self._fit.callbacks)),
        )

    def __local(self, path: str | AnyPath) -> Path:
        """Returns where Keras writes a file: for a URL, in a folder from which it is uploaded."""
        folder = self.__destination.writer.folder
        if isinstance(path, str):
            path = _paths.to_path("filepath", path, self.storage_options)
        if isinstance(path, Path):
            return path.absolute()
        if not path.is_relative_to(folder.stored):
            raise ValueError(
                "Within a `fit`, a URL as `filepath` must stay in the folder in which it began. "
                f"Received: filepath={str(path)!r}"
            )
        (local := folder.local / _paths.relative(path, folder.stored)).parent.mkdir(
            parents=True, exist_ok=True
        )
        return local

    @property
    def __destination(self) -> Destination:
        assert self._destination
        return self._destination

    def __filepath(self) -> Filepath:
        """Returns the current `filepath`, which a subclass may change. The states don't move."""
        is_changed = self.filepath != self._first_filepath
        return (
            Filepath(self.filepath, self.storage_options)
            if is_changed
            else self.__destination.filepath
        )

    def __is_scored_by_steps(self, name: str) -> bool:
        scorers = self._fit.find(Scorer)  # type: ignore[type-abstract]
        return any(each.may_log(name) for each in scorers)

    def __is_between_validations(self, name: str, values: Logs) -> bool:
        running = self._fit.running
        has_validation = bool(running and running.arguments["validation_data"] is not None)
        is_skipped = "batch" not in values and not any(key.startswith("val_") for key in values)
        return has_validation and is_skipped and name.startswith("val_")

    def _kerasx_shared(self) -> list[Any]:
        listed = [*self.track, *self.ignore]
        return [item for item in listed if not isinstance(item, keras.callbacks.Callback)]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_destination": None, "_models": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _models=weakref.WeakSet())


def _placeholders(epoch: int, batch: int | None, logs: Logs | None) -> dict[str, Any]:
    return {"epoch": epoch + 1, **({} if batch is None else {"batch": batch + 1}), **(logs or {})}


def _as_float(value: float | None) -> float | None:
    return None if value is None else float(value)


def _refuse_stock_tuner(callbacks: Sequence[Any], filepath: str) -> None:
    """Raises under keras-tuner's own tuners, whose trials would all resume from one folder."""
    keras_tuner = sys.modules.get("keras_tuner")
    tuners = (getattr(each, "tuner", None) for each in callbacks)
    if keras_tuner and any(isinstance(each, keras_tuner.Tuner) for each in tuners):
        raise keras_tuner.errors.FatalValueError(
            f"Each trial would go on from the run that another has left at {filepath!r}. Use a "
            "tuner from `kerasx.tuning`, which gives each trial a folder of its own."
        )
