"""The checkpoint that resumes by itself."""

import json
import numbers
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import keras
import numpy as np

from kerasx._fit._callback import FitCallback
from kerasx._fit._hooks import Logs
from kerasx._messages import check_choice, check_int, check_positive, warn
from kerasx.callbacks._saver import Saver
from kerasx.checkpoints import _start
from kerasx.checkpoints._destination import Destination, Record
from kerasx.checkpoints._filepath import Filepath, PathLike
from kerasx.checkpoints._schedule import Schedule
from kerasx.checkpoints._state import _tracking
from kerasx.data._cycle_feed import CycleFeed


@runtime_checkable
class TrialFolders(Protocol):
    """A callback that says where the checkpoints go, when the `fit` is part of a tuner's trial."""

    @property
    def is_first_start(self) -> bool: ...

    def place(self, checkpoint: Any) -> str: ...


@runtime_checkable
class Scorer(Protocol):
    """A callback that adds values to the logs of some batches and epochs only."""

    def may_log(self, name: str) -> bool: ...


class ModelCheckpoint(FitCallback):
    """Keras's `ModelCheckpoint`, and a run that carries on when its script is run again.

    Each save holds the whole state of the run: the model, the other callbacks and the place in the
    data. At the start of `fit` the newest is restored, and training goes on at the next batch, with
    the bits that an uninterrupted run would have had. `epochs` is the total.

    Examples:
        >>> save = kerasx.callbacks.ModelCheckpoint("example/model.keras")
        >>> stop = keras.callbacks.EarlyStopping("loss", patience=5)
        >>> model.fit(x, y, epochs=2, callbacks=[save, stop], verbose=0).epoch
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
        track: What belongs to the run, and `fit` never sees: variables, layers, random generators,
            and anything with `state_dict()` and `load_state_dict(state)`.
        ignore: Callbacks and datasets of the `fit` that are neither saved nor restored.
        force_learning_rate: Whether a learning rate that was edited in the script replaces the
            run's. It does so once, and callbacks go on from there.
        max_to_keep: Keeps this many of the newest states and Keras files, and the best. By default,
            two states and the best, and all Keras files.
        every_n_epochs: Saves after the epochs whose number is a multiple of this.
        every_seconds: Also saves the state when this much time has passed since the last save.
        background: Whether training goes on while the state is written.
        metadata: JSON to store with the run. A change on resume is named in a warning.
        every_n_cycles: In `fit_cycles`, takes the place of `every_n_epochs`.
    """

    _PLUMBING = (*FitCallback._PLUMBING, "_destination", "_is_save_point", "_models")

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
        ignore: Sequence[Any] = (),
        force_learning_rate: bool = False,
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
        self.ignore = _check_list("ignore", ignore)
        check_choice("force_learning_rate", force_learning_rate, (True, False))
        self.force_learning_rate = bool(force_learning_rate)
        self._destination: Destination | None = None
        self._is_save_point = False
        self._models: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # It has started on these.

    @property
    def best(self) -> float | None:
        """The best value of `monitor` so far."""
        return self._destination.record.best if self._destination else self.initial_value_threshold

    @best.setter
    def best(self, value: float | None) -> None:
        self.initial_value_threshold = value
        if self._destination:
            self._destination.record.best = value

    def saved_epochs(self, model: keras.Model) -> int:
        """The epoch at which a `fit` of `model` would go on, by the names of the files alone."""
        if self.resume is not True and model not in self._models:
            return 0
        return _start.likely_epoch(Filepath(self.filepath))

    @property
    def async_safe(self) -> bool:
        """Whether Keras may call `on_train_batch_end` in a thread. This class says when not to."""
        return type(self).on_train_batch_end is ModelCheckpoint.on_train_batch_end

    def _prepare(self) -> None:
        fit = self._fit
        trial = next(iter(fit.find(TrialFolders)), None)  # type: ignore[type-abstract]
        self._destination = destination = Destination(
            Filepath(trial.place(self) if trial else self.filepath),
            self._schedule(),
            Record(
                self.monitor,
                mode=None if self.mode == "auto" else self.mode,
                metadata=self.metadata,
                best=self._first_best(),
            ),
            resume=True if trial or fit.model in self._models else self.resume,
            save_best_only=self.save_best_only,
            save_weights_only=self.save_weights_only,
            max_to_keep=self.max_to_keep,
            background=self.background and bool(fit.running),
            verbose=self.verbose,
            threshold=_as_float(self.initial_value_threshold),
        )
        if trial is None and self.resume is True:
            _refuse_stock_tuner(fit.callbacks, self.filepath)
        elif trial and trial.is_first_start and trial is not self:
            _start.erase(destination)  # What lies outside the project outlasts its `overwrite`.
        if not fit.find(Saver):
            fit.join(Saver(fit, is_trial=trial is not None))
            if not fit.running:
                warn(
                    "This ModelCheckpoint isn't called by Keras's `fit`, so it saves but can't "
                    "resume. `kerasx.checkpoints.restore` and `current_epoch` do that by hand."
                )
        [saver] = fit.find(Saver)
        saver.destinations.append(destination)
        saver.tracked += self.track
        saver.ignored += self.ignore
        saver.forces_rate |= self.force_learning_rate

    def _schedule(self) -> Schedule:
        epochs, source = self.every_n_epochs, self._fit.source
        if self.every_n_cycles:
            if not isinstance(source, CycleFeed):
                raise ValueError("`every_n_cycles` needs `kerasx.fit_cycles`, not `model.fit`.")
            epochs = self.every_n_cycles * source.source.epochs_per_cycle
        if self.save_freq == "epoch":
            return Schedule(None, epochs, self.every_seconds)
        return Schedule(int(self.save_freq), None, self.every_seconds)

    def _first_best(self) -> float | None:
        """As in Keras, a callback that serves again still has its best to beat."""
        is_afresh = self.resume is not True and self._fit.model not in self._models
        return _as_float(self.initial_value_threshold if is_afresh else self.best)

    def _ready(self) -> None:
        self._models.add(self._fit.model)

    def _stepped(self) -> None:
        # Keras counts a short last execution as a whole one, and so do its files' names.
        self._is_save_point = self._place.schedule.count_batches(
            self._fit.model.steps_per_execution
        )

    def _wants_logs(self) -> bool:
        return self._is_save_point or self.monitor in self._fit.measured

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._fit.is_deferring or not self._wants_logs():
            return
        names, logs = {"epoch": self._fit.clock.epoch + 1, "batch": batch + 1}, logs or {}
        if self._is_save_point:
            self._place.save_point(self.model, names, logs, self._awaits_evaluation(logs))
        else:
            self._place.save_if_best(self.model, names, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._place.schedule.is_save_epoch(epoch + 1):
            logs = logs or {}
            self._place.save_point(
                self.model, {"epoch": epoch + 1}, logs, self._awaits_evaluation(logs)
            )

    @property
    def _place(self) -> Destination:
        assert self._destination
        return self._destination

    def _awaits_evaluation(self, logs: Logs) -> bool:
        scorers = self._fit.find(Scorer)  # type: ignore[type-abstract]
        return self.monitor not in logs and any(each.may_log(self.monitor) for each in scorers)

    def _shared(self) -> list[Any]:
        listed = [*self.track, *self.ignore]
        return [item for item in listed if not isinstance(item, keras.callbacks.Callback)]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_destination": None, "_models": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _models=weakref.WeakSet())


def _as_float(value: float | None) -> float | None:
    return None if value is None else float(value)


def _refuse_stock_tuner(callbacks: Sequence[Any], filepath: str) -> None:
    """Under keras-tuner's own tuners, all the trials would resume from one folder."""
    keras_tuner = sys.modules.get("keras_tuner")
    tuners = (getattr(each, "tuner", None) for each in callbacks)
    if keras_tuner and any(isinstance(each, keras_tuner.Tuner) for each in tuners):
        raise keras_tuner.errors.FatalValueError(
            f"Each trial would go on from the run that another has left at {filepath!r}. Use a "
            "tuner from `kerasx.tuning`, which gives each trial a folder of its own."
        )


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


def _check_list(name: str, items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise TypeError(f"`{name}` must be a list. Received: {name} of type {type(items).__name__}")
    return list(items)


def _check_track(track: Any) -> list[Any]:
    for item in _check_list("track", track):
        if isinstance(item, ModelCheckpoint):
            raise TypeError("`track` can't hold a ModelCheckpoint: those of one `fit` cooperate.")
        _tracking.check(item)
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
