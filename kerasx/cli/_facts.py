"""What `show` says of a run or of a tuner's trial, as plain data."""

import dataclasses
import json
from typing import Any

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._saved_run import (
    ORACLE,
    SEARCH_DEPTH,
    Best,
    SavedRun,
    find_stores,
    is_locked,
    runs_among,
)
from kerasx.checkpoints._storage._format import State
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._store import age_of
from kerasx.cli._text import name_of

Facts = dict[str, Any]

_TRIAL_STATUSES = {"COMPLETED": "finished", "FAILED": "failed", "INVALID": "failed"}


def of_run(run: SavedRun, name: AnyPath) -> Facts:
    facts: Facts = {"path": name_of(name), "status": run.status, "epoch": 0, "step": 0, "batch": 0}
    facts |= {"epochs": None, "best": None, "bests": [], "metadata": None, "backend": None}
    facts |= {"saved_at": None, "logs": {}, "phases": list(map(_of_phase, run.phase_ends))}
    facts["restarts"] = sum(len(each["restarts"]) for each in facts["phases"])
    facts["rewinds"] = list(map(name_of, run.rewinds))
    facts["checkpoints"] = list(map(_of_state, run.states))
    if run.states:
        newest = run.states[-1]
        bests = list(map(_of_best, run.bests(newest)))
        metadata = (each.metadata for each in newest.records().values())
        facts |= dataclasses.asdict(newest.clock) | {
            "epochs": newest.content.get("epochs"),
            "best": bests[0] if bests else None,
            "bests": bests,
            "metadata": next((each for each in metadata if each is not None), None),
            "backend": newest.content["model"]["backend"],
            "saved_at": newest.content.get("saving", {}).get("time"),
            "logs": newest.describe().logs,
        }
    return facts


def _of_phase(end: State) -> Facts:
    own = {"epochs": end.content.get("epochs"), "restarts": end.content.get("restarts", [])}
    return {"phase": end.phase + 1, **dataclasses.asdict(end.clock), **own}


def _of_state(state: State) -> Facts:
    size = sum(each["bytes"] for each in state.content["files"].values())
    own = {"bytes": size, "logs": state.describe().logs, "path": name_of(state.path)}
    return {"phase": state.phase + 1, **dataclasses.asdict(state.clock), **own}


def _of_best(best: Best) -> Facts:
    facts = {"monitor": best.monitor, "value": best.value}
    if not best.state:
        return facts | dict.fromkeys(("phase", "epoch", "step", "path"))
    age, path = age_of(best.state), name_of(best.state)
    return facts | {"phase": age.phase + 1, "epoch": age.epoch, "step": age.step, "path": path}


def projects_in(folder: AnyPath) -> list[AnyPath]:
    """The keras-tuner projects that a folder is, or holds."""
    if not folder.is_dir():
        return []
    patterns = ("*/" * depth + ORACLE for depth in range(SEARCH_DEPTH + 1))
    found: list[AnyPath] = [file.parent for pattern in patterns for file in folder.glob(pattern)]
    return sorted(found)


def trials_in(folder: AnyPath) -> list[AnyPath]:
    """keras-tuner's own records, which have the scores. States are kept only while needed."""
    found = list(folder.glob("trial.json")) if folder.is_dir() else []
    for project in projects_in(folder):
        found += sorted(project.glob("trial_*/trial.json"))
    return found


def read_trial(file: AnyPath) -> Facts:
    try:
        trial = json.loads(file.read_bytes())
        return {name: trial[name] for name in ("hyperparameters", "status", "score", "best_step")}
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{file} is not the JSON that keras-tuner writes") from error


def of_trial(file: AnyPath) -> Facts:
    trial = read_trial(file)
    values, status = trial["hyperparameters"]["values"], _TRIAL_STATUSES.get(trial["status"])
    runs = runs_among(find_stores(file.parent))
    facts = of_run(runs[-1] if runs else SavedRun([]), file.parent)
    is_going = is_locked(file.parent.parent)
    facts |= {"status": status or ("running" if is_going else facts["status"])}
    if not runs:
        facts |= {"epoch": None, "step": None}
    if trial["score"] is not None:
        epoch = trial["best_step"] + 1
        facts["best"] = {"monitor": "score", "value": trial["score"], "epoch": epoch}
    return facts | {"hyperparameters": values}
