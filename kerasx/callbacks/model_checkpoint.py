"""The checkpoint that resumes by itself."""

import json
import numbers
import os
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np

from kerasx import _keras_compat as compat
from kerasx import _processes
from kerasx._fit import FitCallback, Logs
from kerasx._messages import check_choice, check_int, check_positive, warn
from kerasx.callbacks import _stock_tuner
from kerasx.callbacks._saver import Saver
from kerasx.checkpoints import _start, _tracking
from kerasx.checkpoints._filepath import Filepath, PathLike
from kerasx.checkpoints._schedule import Schedule
from kerasx.checkpoints._series import Record, Series


class ModelCheckpoint(FitCallback):
    """Keras's `ModelCheckpoint`, and a run that carries on when its script is run again.

    Each save holds the whole state of the run. At the start of `fit` the newest is restored, and
    training goes on at the next batch, with the bits that an uninterrupted run would have had.
    `epochs` is the run's total.

    Examples:
        >>> data = kerasx.data.Batches(x, y, seed=0)
        >>> stop = keras.callbacks.EarlyStopping("loss", patience=5)
        >>> save = kerasx.callbacks.ModelCheckpoint("example/model.keras", track=[data, stop])
        >>> model.fit(data, epochs=2, callbacks=[stop, save], verbose=0).epoch
        [0, 1]

    Args:
        filepath: A path that ends in `.keras`, `.weights.h5` or `.h5` gets the files that Keras
            would write, with placeholders such as `{epoch:03d}`, and a folder of states beside
            them. Any other path is a folder for states only, which is faster. Braces in the
            name of a folder that exists are no placeholders.
        monitor: The logged value by which the best is chosen.
        verbose: 1 to announce each save.
        save_best_only: Whether Keras's file is written only for a new best. The state always is.
        save_weights_only: Whether Keras's file holds the weights rather than the model.
        mode: `"min"`, `"max"` or `"auto"`: which `monitor` is better.
        save_freq: `"epoch"`, or a number of batches.
        initial_value_threshold: A value of `monitor` that the first best must beat.
        resume: True goes on with a run that is there. False makes one an error. `"overwrite"`
            deletes it and starts afresh.
        track: What else belongs to the run: kerasx's datasets, callbacks (listed before this one),
            variables, layers, NumPy generators, and anything with `state_dict()` and
            `load_state_dict(state)`.
        max_to_keep: Keeps this many of the newest states and Keras files, and the best. By default,
            two states and the best, and all Keras files.
        every_n_epochs: Saves after the epochs whose number is a multiple of this.
        every_seconds: Also saves the state when this much time has passed since the last save.
        background: Whether training goes on while the state is written.
        metadata: JSON to store with the run. A change on resume is named in a warning.
        every_n_cycles: In `fit_cycles`, takes the place of `every_n_epochs`.
    """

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
        resume: bool | Literal["overwrite"] = True,
        track: Sequence[Any] = (),
        max_to_keep: int | None = None,
        every_n_epochs: int = 1,
        every_seconds: float | None = None,
        background: bool = True,
        metadata: Any = None,
        every_n_cycles: int | None = None,
    ) -> None:
        super().__init__()
        self.filepath = _check_filepath(filepath, save_weights_only)
        if not isinstance(monitor, str):
            raise ValueError(f"`monitor` must name a logged value. Received: monitor={monitor!r}")
        self.monitor = monitor
        self.verbose = verbose
        self.save_best_only = save_best_only
        self.save_weights_only = save_weights_only
        if mode not in ("auto", "min", "max"):
            # Keras only warns, too.
            warn(f'`mode` must be "auto", "min" or "max"; using "auto". Received: mode={mode!r}')
        self.mode = mode if mode in ("min", "max") else "auto"
        self.save_freq = _check_save_freq(save_freq, every_n_epochs)
        if not isinstance(initial_value_threshold, numbers.Real | None):
            raise ValueError(
                "`initial_value_threshold` must be a number. "
                f"Received: initial_value_threshold={initial_value_threshold!r}"
            )
        self.initial_value_threshold: float | None = initial_value_threshold
        check_choice("resume", resume, (True, False, "overwrite"))
        self.resume = resume if isinstance(resume, str) else bool(resume)
        self.track = _check_track(track)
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
        self.metadata = _check_metadata(metadata)
        self._series: Series | None = None
        self._is_copy = False
        # The models that this callback has started on, each with the step at which its last `fit`
        # returned; None if it didn't.
        self._ends: weakref.WeakKeyDictionary[keras.Model, int | None] = weakref.WeakKeyDictionary()

    @property
    def best(self) -> float | None:
        """The best value of `monitor` so far."""
        return self._series.record.best if self._series else self.initial_value_threshold

    @best.setter
    def best(self, value: float | None) -> None:
        self.initial_value_threshold = value
        if self._series:
            self._series.record.best = value

    def saved_epochs(self, model: keras.Model) -> int:
        """The epoch at which a `fit` of `model` would go on, by the names of the files alone."""
        if self.resume is not True and model not in self._ends:
            return 0
        return _start.likely_epoch(Filepath(self.filepath))

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        callbacks = [item for item in self.track if isinstance(item, keras.callbacks.Callback)]
        # Keras hands `params` out in the order of the list.
        self._not_listed_before = [each for each in callbacks if each.params is not params]
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger) and callback.params is params:
                self._prepare_before(callback)

    def _prepare_before(self, logger: keras.callbacks.CSVLogger) -> None:
        """A logger empties its file as it begins, so the run's checks must come first."""
        fit, begin = self._fit, logger.on_train_begin
        if not _processes.is_chief():
            logger.filename = os.devnull

        def checked_begin(logs: Logs | None = None) -> None:
            undo()
            if logger.params is fit.params:
                fit.prepare()
            begin(logs)

        undo = compat.shadow(logger, "on_train_begin", checked_begin)

    def _prepare(self) -> None:
        fit = self._fit
        for callback in self._not_listed_before:
            fault = "comes after it" if callback.params is fit.params else "is not there"
            raise ValueError(
                "ModelCheckpoint must be listed after the callbacks in its `track`, but in "
                f"`callbacks` the {type(callback).__name__} {fault}."
            )
        threshold, epochs = self.initial_value_threshold, self.every_n_epochs
        if self.every_n_cycles:
            if not fit.epochs_per_cycle:
                raise ValueError("`every_n_cycles` needs `kerasx.fit_cycles`, not `model.fit`.")
            epochs = self.every_n_cycles * fit.epochs_per_cycle
        self._series = Series(
            Filepath(fit.trial.place(self) if fit.trial else self.filepath),
            Schedule(
                every_n_batches=None if self.save_freq == "epoch" else int(self.save_freq),
                every_n_epochs=epochs if self.save_freq == "epoch" else None,
                every_seconds=self.every_seconds,
            ),
            Record(
                self.monitor,
                mode=None if self.mode == "auto" else self.mode,
                metadata=self.metadata,
                best=None if threshold is None else float(threshold),
            ),
            resume=True if fit.trial or fit.model in self._ends else self.resume,
            save_best_only=self.save_best_only,
            save_weights_only=self.save_weights_only,
            max_to_keep=self.max_to_keep,
            background=self.background,
            verbose=self.verbose,
        )
        if fit.trial:
            # What lies outside the project's folder outlasts a tuner's `overwrite`.
            if fit.trial.is_first_start and fit.trial is not self:
                _start.erase(self._series)
        elif self.resume is True and (self._is_copy or self._series.store.states()):
            _stock_tuner.refuse(fit.params, self.filepath)
        if not isinstance(fit.closer, Saver):
            fit.closer = Saver(fit)
        fit.closer.add(self._series, self.track, None if fit.trial else self._ends.get(fit.model))

    def _train_begin(self) -> None:
        self._ends[self._fit.model] = None

    def _batch_end(self, logs: Logs) -> None:
        assert self._series
        fit = self._fit
        # Keras counts a short last execution as a whole one, and so do its files' names.
        whole = fit.model.steps_per_execution
        names = {"epoch": fit.clock.epoch + 1, "batch": fit.clock.batch - fit.executed + whole}
        if self._series.schedule.count_batches(whole):
            self._series.save_point(fit.model, names, logs, self._awaits_evaluation(logs))
        elif self.monitor in fit.measured:
            self._series.save_if_best(fit.model, names, logs)

    def _epoch_end(self, logs: Logs) -> None:
        assert self._series
        fit, series = self._fit, self._series
        epoch = fit.clock.epoch + fit.is_paused
        if not series.schedule.is_save_epoch(epoch):
            return
        if not fit.is_paused:
            series.save_point(fit.model, {"epoch": epoch}, logs, self._awaits_evaluation(logs))
        elif series.filepath.has_keras_files and not self.save_best_only:
            # Keras writes this file too. Part of an epoch can't be the best, though.
            series.write_keras_file(fit.model, {"epoch": epoch, **logs})

    def _awaits_evaluation(self, logs: Logs) -> bool:
        evaluators = self._fit.evaluators
        return self.monitor not in logs and any(each.may_log(self.monitor) for each in evaluators)

    def _train_end(self) -> None:
        clock = self._fit.clock
        # If the run is past this `fit`, it is past what the script does before the next one too.
        is_past = (clock.epoch, clock.batch) > (self._fit.params["epochs"], 0)
        self._ends[self._fit.model] = None if is_past else clock.step

    def _shared(self) -> list[Any]:
        return [item for item in self.track if not isinstance(item, keras.callbacks.Callback)]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_series": None, "_ends": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _ends=weakref.WeakKeyDictionary(), _is_copy=True)


def _check_filepath(filepath: PathLike, save_weights_only: bool) -> str:
    parsed = Filepath(filepath)
    if save_weights_only and parsed.has_keras_files and not parsed.text.endswith(".weights.h5"):
        raise ValueError(
            "With `save_weights_only=True`, `filepath` must end in `.weights.h5`, or be a folder. "
            f"Received: filepath={parsed.text!r}"
        )
    return parsed.text


def _check_save_freq(save_freq: Any, every_n_epochs: int) -> Literal["epoch"] | int:
    if save_freq == "epoch":
        return "epoch"
    if isinstance(save_freq, bool) or not isinstance(save_freq, numbers.Integral) or save_freq < 1:
        raise ValueError(
            f'`save_freq` must be "epoch" or a number of batches. Received: save_freq={save_freq!r}'
        )
    if every_n_epochs != 1:
        raise ValueError(
            '`every_n_epochs` needs `save_freq="epoch"`. '
            f"Received: every_n_epochs={every_n_epochs!r}, save_freq={save_freq!r}"
        )
    return int(save_freq)


def _check_track(track: Any) -> list[Any]:
    if not isinstance(track, list | tuple):
        raise TypeError(f"`track` must be a list. Received: track of type {type(track).__name__}")
    for item in track:
        if isinstance(item, ModelCheckpoint):
            raise TypeError("`track` can't hold a ModelCheckpoint: those of one `fit` cooperate.")
        _tracking.adapt(item)
    return list(track)


def _check_metadata(metadata: Any) -> Any:
    """Returns it as it will come back from the disk, so that the two compare equal."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise TypeError(f"{type(value).__name__} is not JSON")

    try:
        return json.loads(json.dumps(metadata, default=plain))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`metadata` must be JSON ({error}). Received: metadata={metadata!r}"
        ) from None
