"""The callback that makes one execution of a trial resumable."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import keras_tuner

from kerasx import _arrays, _places
from kerasx import _keras_compat as compat
from kerasx._fit import FitCallback, Logs
from kerasx._messages import warn
from kerasx.callbacks import ModelCheckpoint
from kerasx.checkpoints import _commit, _tracking
from kerasx.checkpoints._filepath import Filepath, escaped
from kerasx.data import Batches
from kerasx.data._feed import Feed
from kerasx.tuning._progress import Progress


class TrialCheckpoint(ModelCheckpoint):
    """Keeps a run for each `fit` of the execution, and the trial's best weights.

    It also says where all their checkpoints go.
    """

    def __init__(
        self,
        progress: Progress,
        states: Path,
        subfolder: str,
        weights_file: Path,
        objective: keras_tuner.Objective,
        every_seconds: float | None,
    ) -> None:
        super().__init__(escaped(states), monitor="", every_seconds=every_seconds)
        self.best_score, self._progress = progress.best, progress
        self.built_model: keras.Model | None = None
        self._states, self._subfolder = states, subfolder
        self._weights_file, self._objective = weights_file, objective
        self.leave_fits: Callable[[], None] = lambda: None
        self._fits = 0
        self._rewound: list[Feed] = []

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Another execution may have done better since.
        if state["best_score"] is not None and self._is_best(state["best_score"]):
            self.best_score = state["best_score"]

    def place(self, checkpoint: ModelCheckpoint) -> str:
        if checkpoint is self:
            return escaped(self._states / f"fit{self._fits}")
        later_fit = f"-fit{self._fits}" if self._fits else ""
        return Filepath(checkpoint.filepath).within(self._subfolder + later_fit)

    @property
    def is_first_start(self) -> bool:
        return not (self._states / f"fit{self._fits}.begun").exists()

    def follow(self, candidates: Iterable[Any]) -> None:
        """Tracks all that can be tracked. Data starts over in each execution."""
        found = keras.tree.flatten(list(candidates))
        feeds = [each for each in found if isinstance(each, Feed)]
        for feed in feeds:
            if not any(feed is each for each in self._rewound):
                self._rewound.append(feed)
                feed.go_to(0)
        callbacks = (each for each in found if isinstance(each, keras.callbacks.Callback))
        stock = [each for each in callbacks if not isinstance(each, FitCallback)]
        self.track = [*feeds, *filter(_tracking.is_trackable, stock)]

    def join_fits_of(self, model: keras.Model) -> None:
        """Steps into `model.fit`, where alone the data and all the callbacks can be seen."""
        self.built_model, fit = model, model.fit

        def joined_fit(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 2 and list(inspect.signature(fit).parameters)[:2] != ["x", "y"]:
                return fit(*args, **kwargs)  # Not Keras's arguments.
            names = list(inspect.signature(keras.Model.fit).parameters)[1:]
            arguments = _with_batches({**dict(zip(names, args, strict=False)), **kwargs})
            given = keras.tree.flatten(arguments.pop("callbacks", None) or [])
            callbacks = [each for each in given if each is not self]
            data = arguments.pop("x", None)
            self.follow([data, arguments.get("validation_data"), callbacks])
            return fit(data, callbacks=[*callbacks, self], **arguments)

        self.leave_fits = compat.shadow(model, "fit", joined_fit)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self._fit.trial = self
        # Without `join_fits_of`, the hypermodel may have left some out.
        self.track = [each for each in self.track if getattr(each, "params", params) is params]
        self._not_listed_before = []

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        # As keras-tuner does, it keeps the last weights if the score comes only after `fit`.
        score = float(self._objective.get_value(logs)) if self._objective.has_value(logs) else None
        if score is None or self._is_best(score):
            # `get_best_models` loads them into a model as built, without any wrapper around it.
            parts = _places.layer_places(self.model).values()
            model = self.built_model if self.built_model in parts else self.model
            assert model is not None
            with _commit.committing(self._weights_file, self._states.parent) as staged:
                model.save_weights(str(staged))
            self.best_score = self.best_score if score is None else score
        if self.params is not None:  # A hypermodel with a loop of its own calls only this hook.
            super().on_epoch_end(epoch, logs)

    def _ready(self) -> None:
        (self._states / f"fit{self._fits}.begun").touch()
        self._fits, self._has_trained = self._fits + 1, False
        is_tracked = self._fit.feed or any(isinstance(each, Feed) for each in self.track)
        if self._fit.model is not self.built_model and not is_tracked:
            warn(
                "`HyperModel.fit` trains another model than it was given, so the tuner can't see "
                "the data, whose order a restart won't repeat. Give `search` a kerasx dataset."
            )

    def _batch_begin(self) -> None:
        if self._has_trained:
            return
        self._has_trained = True
        # A parent's later fits began from where this one ended then.
        stores = filter(Path.is_dir, self._states.glob("fit*"))
        if outdated := [each for each in stores if not each.with_suffix(".begun").exists()]:
            self._progress.drop_stores(outdated)
            self.best_score = None

    def _is_best(self, score: float) -> bool:
        if self.best_score is None:
            return score == score
        return self._objective.better_than(score, self.best_score)


def _with_batches(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keras shuffles arrays in an order that no restart can repeat."""
    parts = tuple(arguments.get(name) for name in ("x", "y", "sample_weight"))
    leaves = [leaf for leaf in keras.tree.flatten(parts) if leaf is not None]
    if not leaves or not all(map(_arrays.is_dense_rows, leaves)):
        return arguments
    if (split := arguments.pop("validation_split", 0)) and arguments.get("validation_data") is None:
        parts, arguments["validation_data"] = compat.split_for_validation(parts, split)
    size, shuffle = arguments.get("batch_size") or 32, bool(arguments.get("shuffle", True))
    others = {name: arguments[name] for name in arguments.keys() - {"y", "sample_weight"}}
    return {**others, "x": Batches(*parts, batch_size=size, shuffle=shuffle)}
