"""A keras-tuner project as it lies in its folder, read without keras-tuner."""

import dataclasses
import json
import math
from typing import Any

from kerasx._messages import warn
from kerasx._storage import _codec
from kerasx._storage._errors import ChangedError, CheckpointError
from kerasx._storage._paths import AnyPath
from kerasx.checkpoints._saved_run import ORACLE, SEARCH_DEPTH

_STATUSES = {"COMPLETED": "finished", "FAILED": "failed", "INVALID": "failed"}

# This is the `epoch` and the `history` of Keras's `History`.
History = tuple[list[int], dict[str, list[Any]]]


@dataclasses.dataclass
class Trial:
    """What a `trial.json` says.

    Attributes:
        status: None while it hasn't ended.
        objective: Its name, or "score" if the record leaves that open.
        histories: One for each execution that has returned one, under kerasx's tuners.
        spread: The standard deviation of the score over the folds, if it had any.
        rank: Among the scored trials of its project, from 1.
    """

    folder: AnyPath
    status: str | None
    values: dict[str, Any]
    score: float | None
    best_step: int
    objective: str
    direction: str | None
    histories: list[History]
    spread: float | None = None
    rank: int | None = None

    @classmethod
    def read(cls, file: AnyPath) -> "Trial":
        try:
            saved = json.loads(file.read_bytes())
            own = _codec.decode(saved.get("kerasx")) or _objective_by_score(saved)
            if f"{own['objective']}_fold0" in (metrics := saved["metrics"]["metrics"]):
                own["spread"] = metrics[f"{own['objective']}_std"]["observations"][0]["value"][0]
            found = _STATUSES.get(saved["status"]), saved["hyperparameters"]["values"]
            return cls(file.parent, *found, saved["score"], saved["best_step"], **own)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{file} is not the JSON that keras-tuner writes") from error

    @property
    def best_epoch(self) -> int:
        """keras-tuner's `best_step` counts from the first epoch of the trial's own `History`."""
        first = next((epochs[0] for epochs, _ in self.histories if epochs), None)
        first = self.values.get("tuner/initial_epoch", 0) if first is None else first
        return first + self.best_step + 1

    @property
    def last_epoch(self) -> int | None:
        return max((epochs[-1] + 1 for epochs, _ in self.histories if epochs), default=None)


def without_tuners_own(values: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in values.items() if not name.startswith("tuner/")}


def _objective_by_score(saved: dict[str, Any]) -> dict[str, Any]:
    """keras-tuner doesn't note the objective, but that is the one metric with the trial's score."""
    found = [
        (name, metric["direction"])
        for name, metric in saved["metrics"]["metrics"].items()
        if any(each["value"] == [saved["score"]] for each in metric["observations"])
    ]
    name, direction = found[0] if len(found) == 1 else ("score", None)
    return {"objective": name, "direction": direction, "histories": []}


def _rank(trials: list[Trial]) -> None:
    if known := next((each for each in trials if each.direction), None):
        scored = [each for each in trials if each.score is not None and not math.isnan(each.score)]
        scored.sort(key=lambda each: each.score or 0, reverse=known.direction == "max")
        for rank, trial in enumerate(scored, 1):
            trial.rank, trial.objective = rank, known.objective


def read_all(files: list[AnyPath]) -> list[Trial]:
    """Returns the readable trials, in the order of `files` and with their ranks."""
    trials = []
    for file in files:
        try:
            trials.append(Trial.read(file))
        except ChangedError:
            raise
        except CheckpointError as damage:
            warn(f"Passing over a trial: {damage}.")
    for project in {each.folder.parent for each in trials}:
        _rank([each for each in trials if each.folder.parent == project])
    return trials


def records_in(folder: AnyPath) -> list[AnyPath]:
    """The `trial.json` of a trial, or those of the projects that a folder is or holds."""
    if not folder.is_dir():
        return []
    patterns = ("*/" * depth + ORACLE for depth in range(SEARCH_DEPTH + 1))
    projects: list[AnyPath] = [file.parent for pattern in patterns for file in folder.glob(pattern)]
    found = list(folder.glob("trial.json"))
    for project in sorted(projects):
        found += sorted(project.glob("trial_*/trial.json"))
    return found
