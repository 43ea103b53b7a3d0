"""The mixin that makes a tuner's search resumable."""

import copy
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from kerasx import _seeding
from kerasx._fit._callback import FitCallback
from kerasx._messages import check_choice, check_int, check_positive, warn
from kerasx._state._stateful import Stateful, as_stateful
from kerasx._storage._disk import Limits
from kerasx._storage._paths import AnyPath, Options, to_path
from kerasx.callbacks import ModelCheckpoint
from kerasx.data._feed import Feed
from kerasx.tuning import _memory, _outputs, _progress, _tuner_compat
from kerasx.tuning._cross_validation import CrossValidating
from kerasx.tuning._parallel import _pool, _shares
from kerasx.tuning._progress import TrialProgress
from kerasx.tuning._project import Project
from kerasx.tuning._shared_data import SharedData
from kerasx.tuning._trial_checkpoint import TrialCheckpoint
from kerasx.tuning._tuner_compat import PARENT

_UNTITLED = "untitled_project"


class ResumableTuner(CrossValidating):
    """Makes a `keras_tuner.Tuner` go on within the trial in which it was killed.

    The search then ends with the trials, scores and best model of one that was never stopped.
    List it before the tuner among the bases. Its arguments are the tuner's. `directory` may be a
    URL, with `storage_options`, `upload_deadline` and `outage_limit` as in `ModelCheckpoint`.
    `workers` is the number of processes that run trials. `carry_state` is for `Hyperband`.

    Examples:
        >>> import keras_tuner
        >>> class MyTuner(kerasx.tuning.Resumable, keras_tuner.Tuner):
        ...     save_every_seconds = 60
        >>> tuner = MyTuner(keras_tuner.oracles.RandomSearchOracle("loss"), build)

    Attributes:
        save_every_seconds: A trial is saved after each epoch, and this often within one.
    """

    save_every_seconds: float | None = 600

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(ResumableTuner)]
        if any(each.__module__.startswith("keras_tuner.") for each in earlier):
            raise TypeError(f"`Resumable` must come before the tuner in {cls.__name__}'s bases.")

    def __init__(
        self,
        *args: Any,
        workers: int = 1,
        storage_options: Options = None,
        upload_deadline: float = Limits.deadline,
        outage_limit: float = Limits.outage,
        carry_state: bool = False,
        **kwargs: Any,
    ) -> None:
        check_choice("carry_state", carry_state, (True, False))
        self.carry_state, self.workers = carry_state, check_int("workers", workers)
        if self.workers > 1:
            _check_alone(workers, kwargs.get("distribution_strategy"))
            _shares.leave_gpu_memory_free()
        directory = kwargs.get("directory") or "."
        parsed = to_path("directory", os.fspath(directory), storage_options)
        limits = Limits(
            check_positive("outage_limit", outage_limit),
            check_positive("upload_deadline", upload_deadline),
        )
        self._project = project = Project(parsed, limits)
        if project.is_remote or "://" in os.fspath(directory):
            kwargs["directory"] = str(project.work.local)
        folder = project.work.local / (kwargs.get("project_name") or _UNTITLED)
        if project.is_remote and _tuner_compat.is_distributed():
            raise ValueError(
                "The workers of a distributed search share `directory`, so it must be a folder "
                f"that they all have mounted. Received: directory={directory!r}"
            )
        if project.is_remote and kwargs.get("overwrite"):
            project.empty(folder)
        project.fetch_records(folder)
        if _tuner_compat.is_worker():
            # Only the chief overwrites, as a restarted worker must not wipe the others' trials.
            kwargs["overwrite"] = False
        self._checkpoint: TrialCheckpoint | None = None
        self._number, self._values_hash = -1, 0
        self._report: Callable[[tuple[int, ...]], None] | None = None
        self._first_states: list[tuple[Stateful, Any]] = []
        self._shared_data = SharedData([], Path())
        super().__init__(*args, **kwargs)

    def search(self, *fit_args: Any, **fit_kwargs: Any) -> None:
        """Runs the trials that are left. The arguments go to `fit`, but for `cv` and `groups`.

        Args:
            *fit_args: As in keras-tuner.
            **fit_kwargs: As in keras-tuner. `cv` is a number of folds or a scikit-learn splitter,
                and makes a trial's score the mean over the folds. Rows with the same value in
                `groups` stay on one side of each fold.
        """
        self.draw_folds(fit_args, fit_kwargs)
        if _tuner_compat.is_worker():
            return self._search_here(fit_args, fit_kwargs)
        with self._project.claimed(self.project_dir):
            self.check_folds_are_the_same()
            if not _tuner_compat.is_distributed():
                _tuner_compat.requeue_ongoing(self.oracle)
            if self.workers > 1:
                _pool.search(self, fit_args, fit_kwargs)
            else:
                self._search_here(fit_args, fit_kwargs)
            for trial_id in self.oracle.end_order:
                TrialProgress.delete(self._trial_folder(trial_id))

    def run_as_worker(self, trial: Trial, report: Any, args: Any, kwargs: Any) -> None:
        """Runs a trial in a worker's copy of the tuner, which has the trial's folder to itself."""
        self._report, self.directory = report, str(self._project.work.local)
        with self._project.claimed(self.local_trial_folder(trial.trial_id)):
            self._share(args, kwargs, self._progress(trial.trial_id).folder / _progress.DATA)
            self.try_trial(trial, *args, **kwargs)

    def take_back(self, trial_id: str) -> None:
        self._project.take_back(self.local_trial_folder(trial_id))

    def on_trial_end(self, trial: Trial) -> None:
        metrics, name = self.oracle.get_trial(trial.trial_id).metrics, self.oracle.objective.name
        has_score = metrics.exists(name) and not math.isnan(metrics.get_best_value(name))
        if trial.status != TrialStatus.COMPLETED or not has_score:
            for progress in TrialProgress.all_of(self._trial_folder(trial.trial_id)):
                progress.fail()
        super().on_trial_end(trial)

    def get_trial_dir(self, trial_id: str) -> str:
        """Returns the trial's local folder, with the files that it has in a bucket."""
        self._project.fetch_trial(folder := super().get_trial_dir(trial_id), but=[_progress.FOLDER])
        return folder

    def local_trial_folder(self, trial_id: str) -> Path:
        return Path(super().get_trial_dir(trial_id)).absolute()

    def write_json(self, path: Path, content: Any) -> None:
        self._project.write_json(path, content)

    def tidy_up(self) -> None:
        for trial_id in set(self.oracle.end_order) - _tuner_compat.may_be_continued(self.oracle):
            TrialProgress.delete(self._trial_folder(trial_id))

    def histories_of(self, trial_id: str) -> list[Any]:
        results = (n.results for n in TrialProgress.all_of(self._trial_folder(trial_id)))
        return [each for part in results for each in part if isinstance(each, tuple)]

    def score_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> None:
        # Running the trial may add to its values, but a restart may leave that part of it out.
        values = trial.hyperparameters.values
        self._values_hash = _hash({n: values[n] for n in values if not n.startswith("tuner/")})
        self.begin_fold()
        super().score_trial(trial, *args, **kwargs)

    def begin_fold(self) -> None:
        self._number = -1

    def begin_execution(self, trial: Trial, callbacks: list[Any]) -> None:
        # Executions count over the whole trial, as a subclass may call `run_trial` for each fold.
        self._number = number = self._number + 1
        name = "/".join(filter(None, [trial.trial_id, self.fold_folder]))
        self._subfolder = f"{self.project_name}/trial_{name}/execution{number}"
        for callback in callbacks:
            _outputs.move_files(callback, self._subfolder)
            if isinstance(callback, keras.callbacks.TensorBoard):
                callback.log_dir = self.log_folder(callback.log_dir, name, number)

    def run_execution(self, trial: Trial, *args: Any, **kwargs: Any) -> Any:
        with self._project.failing_the_search():
            progress = self._progress(trial.trial_id)
            if not progress.has_begun:
                self._start_progress(trial, progress)
            if self._number >= len(progress.results):
                return self._train(trial, progress, args, kwargs)
            self._report_place(0, -1)
            return progress.result(self._number)

    def build_model(self, hp: keras_tuner.HyperParameters) -> Any:
        if self._checkpoint:
            keras.utils.set_random_seed(self._seed)
        # Without a parent, Hyperband leaves the weights alone.
        has_state = self._checkpoint and self._has_parents_state
        parent = hp.values.pop(PARENT, None) if has_state else None
        try:
            model = super().build_model(hp)
        finally:
            if parent is not None:
                hp.values[PARENT] = parent
        if self._checkpoint and isinstance(model, keras.Model):
            self._checkpoint.join_fits_of(model)
        return model

    def _search_here(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        folder = self._project.stored(self.project_dir) / f"kerasx-data-{self.tuner_id}"
        self._share(args, kwargs, folder)
        with _memory.quick_collections():
            super().search(*args, **kwargs)

    def _report_place(self, fit: int, epoch: int) -> None:
        if self._report:
            self._report((self._fold or 0, self._number, fit, epoch))

    def _progress(self, trial_id: str) -> TrialProgress:
        return TrialProgress.of(self._trial_folder(trial_id) / self.fold_folder)

    def _trial_folder(self, trial_id: str) -> AnyPath:
        return self._project.stored(self.local_trial_folder(trial_id))

    def _start_progress(self, trial: Trial, progress: TrialProgress) -> None:
        parent_id = trial.hyperparameters.values.get(PARENT)
        parent = self._progress(parent_id) if parent_id and self.carry_state else None
        if parent and not any(parent.folder.glob("execution*/*/epoch-*")):
            parent = None
            warn(
                f"Trial {parent_id} left no state, so trial {trial.trial_id} starts from its best "
                "weights with a new optimizer, as in keras-tuner."
            )
        if parent and self.weights_file(parent_id).exists():
            self.weights_file(trial.trial_id).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.weights_file(parent_id), self.weights_file(trial.trial_id))
        self._project.work.send_others()
        progress.begin(parent)

    def _train(
        self, trial: Trial, progress: TrialProgress, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        values, states = trial.hyperparameters.values, progress.states_of(self._number)
        key = [
            _tuner_compat.seed_of(self.oracle),
            self._values_hash,
            self._number,
            progress.attempt,
        ]
        self._seed = _seeding.derive_seed([abs(part) for part in key])
        self._has_parents_state = progress.carries_state and any(states.glob("*/epoch-*"))
        self._has_parents_state &= PARENT in values
        if self._has_parents_state and "initial_epoch" in kwargs:
            # A state has its own epoch, and a later `fit` may have no state.
            kwargs["initial_epoch"] = 0
        for shared, state in self._first_states:
            shared.load_state_dict(copy.deepcopy(state))
        boards = [n for n in kwargs["callbacks"] if isinstance(n, keras.callbacks.TensorBoard)]
        for board in boards:
            _outputs.write_hparams(board.log_dir, trial.trial_id, values)
        self._checkpoint = checkpoint = TrialCheckpoint(
            progress,
            states,
            self._subfolder,
            self.weights_file(trial.trial_id).absolute(),
            self.oracle.objective,
            self.save_every_seconds,
            self._shared_data,
            self._project,
            dict(values),
            self._report_place if self._report else None,
        )
        execution = f"{self._subfolder} {progress.attempt}"
        self._shared_data.catch_up(execution)
        checkpoint.rewind([*args, *kwargs.values()])
        callbacks = [*kwargs.pop("callbacks"), checkpoint]
        try:
            result = super().run_execution(trial, *args, callbacks=[*callbacks], **kwargs)
        finally:
            self._checkpoint = None
            checkpoint.leave_fits()
            _close_fits(callbacks)
            _memory.drop_compiled_code()
        self._project.work.send_others()
        self._shared_data.save(execution)
        progress.finish_execution(
            result, checkpoint.best_score, keeps_state=self.carry_state and "tuner/round" in values
        )
        return result

    def _share(self, args: tuple[Any, ...], kwargs: dict[str, Any], data_folder: AnyPath) -> None:
        self._shared_data = SharedData([*args, *kwargs.values()], data_folder)
        # What the callbacks' copies still share starts each execution as it started the search.
        callbacks = kwargs.get("callbacks") or []
        tracked = (item for n in callbacks if isinstance(n, ModelCheckpoint) for item in n.track)
        shared = (n for n in tracked if not isinstance(n, keras.callbacks.Callback | Feed))
        adapters = filter(None, map(as_stateful, shared))
        self._first_states = [(each, copy.deepcopy(each.state_dict())) for each in adapters]


def _check_alone(workers: int, strategy: Any) -> None:
    if strategy is not None or _tuner_compat.is_distributed():
        other = "`distribution_strategy`" if strategy is not None else "keras-tuner's chief"
        raise ValueError(
            f"`workers` divides this machine among processes of its own, so it can't be used with "
            f"{other}. Received: workers={workers}"
        )


def _close_fits(callbacks: list[Any]) -> None:
    """A hypermodel's own loop may raise or return without `on_train_end`, and leave locks held."""
    for each in callbacks:
        if isinstance(each, FitCallback) and hasattr(each, "_fit"):
            each._fit.close()


def _hash(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
