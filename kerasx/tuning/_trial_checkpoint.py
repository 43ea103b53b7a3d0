"""The callback that makes one execution of a trial resumable."""

import inspect
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import keras_tuner

from kerasx import _keras
from kerasx._fit._hooks import Logs
from kerasx._model import _places
from kerasx._resume._saving import Saver
from kerasx._storage import _commit, _paths
from kerasx._storage._paths import AnyPath
from kerasx.callbacks import ModelCheckpoint
from kerasx.checkpoints._filepath import Filepath, escaped
from kerasx.data._feed import Feed
from kerasx.tuning._progress import TrialProgress
from kerasx.tuning._project import Project
from kerasx.tuning._shared_data import SharedData


class TrialCheckpoint(ModelCheckpoint):
    """Keeps a run for each `fit` of the execution, and the trial's best weights.

    It also says where each `ModelCheckpoint` of those fits saves.
    """

    def __init__(
        self,
        progress: TrialProgress,
        states: AnyPath,
        subfolder: str,
        weights_file: Path,
        objective: keras_tuner.Objective,
        every_seconds: float | None,
        shared: SharedData,
        project: Project,
        hyperparameters: dict[str, Any],
        report: Callable[[int, int], None] | None,
    ) -> None:
        super().__init__("unused", monitor="", every_seconds=every_seconds)  # See `filepath_of`.
        self.outage_limit, self.upload_deadline = project.limits.outage, project.limits.deadline
        self._project, self.hyperparameters = project, hyperparameters
        # A promoted trial goes on from its parent's state, though it has other `tuner/` values.
        self.resume = "always" if progress.carries_state else True
        self.best_score, self._progress = progress.best, progress
        self.built_model: keras.Model | None = None
        self._states, self.trial_name = states, subfolder
        self._weights_file, self._objective = weights_file, objective
        self.leave_fits: Callable[[], None] = lambda: None
        self._fits, self._has_trained = 0, True
        self._rewound: list[Feed] = []
        self._shared_data, self._compilation = shared, object()
        self._report = report  # A worker says with this which fit and epoch it has come to.

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Another execution may have done better since.
        if state["best_score"] is not None and self._is_best(state["best_score"]):
            self.best_score = state["best_score"]

    def filepath_of(self, checkpoint: ModelCheckpoint) -> Filepath:
        storage = self._project.storage
        if checkpoint is self:
            folder = escaped(self._states / f"fit{self._fits}")
            return Filepath(folder, _paths.options_of(self._states), storage)
        later_fit = f"-fit{self._fits}" if self._fits else ""
        filepath = Filepath(checkpoint.filepath, checkpoint.storage_options)
        return Filepath(
            filepath.within(self.trial_name + later_fit), checkpoint.storage_options, storage
        )

    @property
    def is_first_start(self) -> bool:
        return not (self._states / f"fit{self._fits}.begun").is_file()

    def rewind(self, candidates: Iterable[Any]) -> None:
        """Data starts over in each execution."""
        for each in keras.tree.flatten(list(candidates)):
            if isinstance(each, Feed) and not any(each is other for other in self._rewound):
                self._rewound.append(each)
                each.go_to(0)

    def join_fits_of(self, model: keras.Model) -> None:
        """Steps into `model.fit`, as a hypermodel need not pass its callbacks on."""
        self.built_model, fit = model, model.fit

        def joined_fit(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 2 and list(inspect.signature(fit).parameters)[:2] != ["x", "y"]:
                return fit(*args, **kwargs)  # These are not Keras's arguments.
            names = list(inspect.signature(keras.Model.fit).parameters)[1:]
            arguments = {**dict(zip(names, args, strict=False)), **kwargs}
            given = keras.tree.flatten(arguments.pop("callbacks", None) or [])
            callbacks = [each for each in given if each is not self]
            data = arguments.pop("x", None)
            if self._report and arguments.get("verbose", "auto") in ("auto", 1):
                arguments["verbose"] = 2  # A worker prints to a file.
            self.rewind([data, arguments.get("validation_data")])
            return fit(data, callbacks=[*callbacks, self], **arguments)

        self.leave_fits = _keras.shadow(model, "fit", joined_fit)

    def _kerasx_prepare(self) -> None:
        # A hypermodel's own loop can't be resumed, so only its best weights are kept.
        if self._fit.running:
            super()._kerasx_prepare()

    def _kerasx_stepped(self) -> None:
        """Its states are saved by epochs and by the clock only."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._report:
            self._report(self._fits, epoch)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        score = float(self._objective.get_value(logs)) if self._objective.has_value(logs) else None
        # As in keras-tuner, the last weights are kept if the score comes only after `fit`.
        is_last = score is None and not self._awaits_validation(logs)
        if is_last or (score is not None and self._is_best(score)):
            # `get_best_models` loads the weights into a model as built, with no wrapper around it.
            parts = _places.layer_places(self.model).values()
            model = self.built_model if self.built_model in parts else self.model
            assert model is not None
            self._save_weights(model)
            self.best_score = self.best_score if score is None else score
        if self._fit.running:
            super().on_epoch_end(epoch, logs)

    def _kerasx_ready(self) -> None:
        if self._fit.running:
            mark = self._states / f"fit{self._fits}.begun"
            with self._project.storage.staging(mark) as staged:
                staged.touch()
                self._project.storage.put(staged, mark)
            self._fits, self._has_trained = self._fits + 1, False
            if self._report:
                self._report(self._fits, -1)

    def _kerasx_batch_begin(self) -> None:
        if self._has_trained:
            return
        self._has_trained = True
        # A parent's later fits began from where this one ended then.
        stores = (each for each in self._states.glob("fit*") if each.is_dir())
        if outdated := [
            each for each in stores if not (each.parent / f"{each.name}.begun").is_file()
        ]:
            self._progress.drop_stores(outdated)
            self.best_score = None

    def _kerasx_after_training(self) -> None:
        if not self._fit.running or not (log := self._fit.find(Saver)[0].read_log):
            return
        for index, source in log.sources.items():
            self._shared_data.count_opened(source.data, log.opened[index])
        # Except on TensorFlow, Keras has opened the data once more, to build what is new.
        before, self._compilation = self._compilation, _keras.compilation(self._fit.model)
        if before is not self._compilation and keras.backend.backend() != "tensorflow":
            self._shared_data.count_opened(self._fit.source, 1)

    def _save_weights(self, model: keras.Model) -> None:
        """A model's own `save_weights` may write several files, or none."""
        self._weights_file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            "", _commit.TEMPORARY, self._weights_file.parent
        ) as staging:
            model.save_weights(str(Path(staging, self._weights_file.name)))
            for staged in list(Path(staging).iterdir()):
                _commit.commit(staged, file := self._weights_file.with_name(staged.name))
                self._project.work.send(file, may_be_edited=False)

    def _awaits_validation(self, logs: Logs) -> bool:
        """An epoch that `validation_freq` leaves without a score must not replace the best."""
        running = self._fit.running
        has_validation = bool(running and running.arguments["validation_data"] is not None)
        is_skipped = has_validation and not any(name.startswith("val_") for name in logs)
        return is_skipped and self.best_score is not None

    def _is_best(self, score: float) -> bool:
        if self.best_score is None:
            return score == score
        return self._objective.better_than(score, self.best_score)
