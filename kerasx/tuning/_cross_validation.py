"""The part of a tuner that runs a trial once for each fold."""

import contextlib
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus

from kerasx._messages import check_choice
from kerasx._storage import _commit
from kerasx.tuning import _tuner_compat
from kerasx.tuning._folds import Folds

_RECORD = "kerasx-folds.json"


class CrossValidating(_tuner_compat.Seams):
    """A fold is like a trial within the trial, so Hyperband's weights never cross the folds."""

    _drawn_folds: Folds | None = None
    _fold: int | None = None

    def load_model(self, trial: Trial, fold: int | None = None) -> Any:
        """Returns a trial's model. After a search with `cv`, that of `fold` or of the best one."""
        if fold is not None:
            if not (folds := tuple(range(len(self._scores_by_fold(trial))))):
                raise ValueError(f"`fold` is for a trial that `cv` has scored. Received: {fold=}")
            check_choice("fold", fold, folds)
        with self._in_fold(self._best_fold(trial) if fold is None else fold):
            try:
                return super().load_model(trial)
            except FileNotFoundError as error:
                if trial.status == TrialStatus.FAILED:
                    error.add_note(f"Trial {trial.trial_id} has failed, and left no weights.")
                raise

    def get_best_models(self, num_models: int = 1) -> list[Any]:
        """As in keras-tuner. After a search with `cv`, it prints which fold each model is from."""
        models, name = super().get_best_models(num_models), self.oracle.objective.name
        for trial in self.oracle.get_best_trials(num_models):
            if (fold := self._best_fold(trial)) is not None:
                scores = self._scores_by_fold(trial)
                print(
                    f"Trial {trial.trial_id}: the model of fold {fold}, the best of folds 0 to "
                    f"{len(scores) - 1}, with {name} {scores[fold]:.4g}. Their mean is "
                    f"{np.mean(scores):.4g} +/- {np.std(scores):.2g}."
                )
        return models

    def begin_fold(self) -> None:
        raise NotImplementedError

    @property
    def fold_folder(self) -> str:
        return "" if self._fold is None else f"fold{self._fold}"

    def place_of_weights(self, usual: Path) -> Path:
        return usual.parent / self.fold_folder / usual.name

    def draw_folds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes `cv` and `groups` out of `kwargs`, unless they are for the user's own `fit`."""
        self._drawn_folds = None
        if _tuner_compat.has_own_fit(self, with_argument="cv"):
            return
        if (cv := kwargs.pop("cv", None)) is not None:
            self._drawn_folds = Folds(cv, kwargs.pop("groups", None), (args, kwargs))
        elif not _tuner_compat.has_own_fit(self) and kwargs.pop("groups", None) is not None:
            raise ValueError("`groups` tells `cv` how to split the rows. Received: cv=None")

    def check_folds_are_the_same(self) -> None:
        record = Path(self.project_dir, _RECORD)
        saved = json.loads(record.read_bytes()) if record.exists() else []
        if saved == (drawn := self._drawn_folds.checksums if self._drawn_folds else []):
            return
        if self.oracle.trials:
            raise ValueError(
                "`cv` must give the folds on which the search began, or the scores couldn't be "
                "compared. For a new search, change `project_name` or pass `overwrite=True`. "
                f"Received: {len(drawn) or 'no'} folds, where it had {len(saved) or 'no'} others"
            )
        self.write_json(record, drawn)

    def score_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> None:
        if not self._drawn_folds:
            return super().score_trial(trial, *args, **kwargs)
        objective, summaries = self.oracle.objective, []
        for fold in range(len(self._drawn_folds)):
            fold_args, fold_kwargs = self._drawn_folds.arguments_of(fold, (args, kwargs))
            with self._in_fold(fold):
                self.begin_fold()
                results = self.run_trial(trial, *fold_args, **fold_kwargs)
            del fold_args, fold_kwargs  # Or two copies of the data would be there at once.
            summaries.append(_tuner_compat.summary_of(results, objective))
        by_fold, steps = zip(*summaries, strict=True)
        metrics, _ = _tuner_compat.summary_of(list(by_fold), objective)
        scores = [float(each[objective.name]) for each in by_fold]
        metrics[f"{objective.name}_std"] = np.std(scores)
        metrics |= {f"{objective.name}_fold{fold}": each for fold, each in enumerate(scores)}
        self._share_weights_of(trial.trial_id, self._best_of(scores))
        self.oracle.update_trial(trial.trial_id, metrics, step=int(statistics.mean(steps)))

    def _share_weights_of(self, trial_id: str, fold: int) -> None:
        """keras-tuner looks for a trial's weights in the trial's own folder."""
        with self._in_fold(fold):
            folder = self.weights_file(trial_id).parent
        for file in filter(Path.is_file, folder.glob("*")):
            with _commit.committing(folder.parent / file.name) as staged:
                _commit.link(file, staged)

    @contextlib.contextmanager
    def _in_fold(self, fold: int | None) -> Iterator[None]:
        before, self._fold = self._fold, fold
        try:
            yield
        finally:
            self._fold = before

    def _scores_by_fold(self, trial: Trial) -> list[float]:
        scores: list[float] = []
        while trial.metrics.exists(name := f"{self.oracle.objective.name}_fold{len(scores)}"):
            scores.append(trial.metrics.get_best_value(name))
        return scores

    def _best_fold(self, trial: Trial) -> int | None:
        return self._best_of(scores) if (scores := self._scores_by_fold(trial)) else None

    def _best_of(self, scores: list[float]) -> int:
        losses = np.negative(scores) if self.oracle.objective.direction == "max" else scores
        return int(np.argsort(losses, kind="stable")[0])  # NaN comes last.
