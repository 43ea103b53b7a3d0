"""What `show` says of a run or of a tuner's trial, as plain data."""

import dataclasses
from typing import Any

from kerasx._state._manifest import Manifest, clock_in, records_in
from kerasx._state._phases import Phase
from kerasx._storage import _codec
from kerasx._storage._format import State
from kerasx._storage._paths import AnyPath
from kerasx._storage._store import age_of
from kerasx.checkpoints._checkpoint import describe
from kerasx.checkpoints._runs import RunNotes, RunStore
from kerasx.checkpoints._saved_run import (
    TRIAL_DEPTH,
    Best,
    SavedRun,
    find_stores,
    is_locked,
    runs_among,
)
from kerasx.checkpoints._set_aside import REWIND
from kerasx.cli._text import name_of
from kerasx.cli._trials import Trial

Facts = dict[str, Any]


def of_run(run: SavedRun, name: AnyPath) -> Facts:
    facts: Facts = {"path": name_of(name), "status": run.status, "epoch": 0, "step": 0, "batch": 0}
    facts |= {"epochs": None, "best": None, "bests": [], "metadata": None, "backend": None}
    facts |= {
        "saved_at": None,
        "logs": {},
        "phases": [_of_phase(run, *n) for n in enumerate(run.phases)],
    }
    facts["restarts"] = sum(len(each["restarts"]) for each in facts["phases"])
    facts["run"] = run.stores[0].current.number if run.stores else 1
    facts["earlier_runs"] = [
        _of_earlier_run(n, each) for n in run.stores for each in n.earlier_runs
    ]
    rewound = [each["path"] for each in facts["earlier_runs"] if each["reason"] == REWIND]
    # kerasx 0.2.0 moved what it rewound to folders of their own.
    facts["rewinds"] = rewound + [
        name_of(n) for each in run.stores for n in sorted(each.folder.glob("rewound-*"))
    ]
    facts["diverged_at"] = run.diverged_at and dataclasses.asdict(run.diverged_at)
    facts["events"] = _events_in(run.states[-1]) if run.states else []
    facts["checkpoints"] = list(map(_of_state, run.states))
    if run.states:
        newest = run.states[-1]
        bests = list(map(_of_best, run.bests(newest)))
        metadata = (each.metadata for each in records_in(newest).values())
        facts |= dataclasses.asdict(clock_in(newest)) | {
            "epochs": newest.content.get("epochs"),
            "best": bests[0] if bests else None,
            "bests": bests,
            "metadata": next((each for each in metadata if each is not None), None),
            "backend": newest.content["model"]["backend"],
            "saved_at": Manifest.of(newest).saved_at,
            "logs": describe(newest).logs,
        }
    return facts


def _events_in(state: State) -> list[Facts]:
    """The skipped batches and the rollbacks of a `RecoverOnNaN`."""
    for saved in Manifest.of(state).tracked.values():
        if isinstance(saved, dict) and {"events", "given_up"} <= saved.keys():
            is_long = not all(isinstance(each, list) for each in saved["events"].values())
            columns = _codec.decode(saved["events"], state.read_arrays() if is_long else None)
            return [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
    return []


def _of_phase(run: SavedRun, number: int, phase: Phase) -> Facts:
    ends = [Manifest.of(each) for each in run.states if each.path.name == phase.state]
    epochs = ends[-1].epochs if ends else phase.fit and phase.fit.epochs
    own = {"epochs": epochs, "restarts": ends[-1].restarts if ends else []}
    own["continues_series"] = bool(phase.fit and phase.fit.continues_series)
    return {"phase": number + 1, **dataclasses.asdict(phase.clock), **own}


def _of_earlier_run(store: RunStore, run: RunNotes) -> Facts:
    path = name_of(store.folder_of(run.number))
    return {"run": run.number, "steps": run.steps, "reason": run.reason, "path": path}


def _of_state(state: State) -> Facts:
    size = sum(each["bytes"] for each in state.content["files"].values())
    own = {"bytes": size, "logs": describe(state).logs, "path": name_of(state.path)}
    return {"phase": age_of(state.path).phase + 1, **state.content["clock"], **own}


def _of_best(best: Best) -> Facts:
    facts = {"monitor": best.monitor, "value": best.value}
    if not best.state:
        return facts | dict.fromkeys(("phase", "epoch", "step", "path"))
    age, path = age_of(best.state), name_of(best.state)
    return facts | {"phase": age.phase + 1, "epoch": age.epoch, "step": age.step, "path": path}


def of_trial(trial: Trial) -> Facts:
    runs = runs_among(find_stores(trial.folder, TRIAL_DEPTH - 1))
    facts = of_run(runs[-1] if runs else SavedRun([]), trial.folder)
    is_going = is_locked(trial.folder.parent)
    facts |= {"status": trial.status or ("running" if is_going else facts["status"])}
    if not runs:
        facts |= {"epoch": trial.last_epoch, "step": None}
    if trial.score is not None:
        facts["best"] = {
            "monitor": trial.objective,
            "value": trial.score,
            "epoch": trial.best_epoch,
        } | ({} if trial.spread is None else {"spread": trial.spread})
    return facts | {"hyperparameters": trial.values, "rank": trial.rank}
