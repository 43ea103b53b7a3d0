"""`kerasx show`."""

import datetime
import json
import math
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich import filesize
from rich.text import Text

from kerasx._storage._paths import AnyPath, is_below
from kerasx.checkpoints import _reading
from kerasx.checkpoints._saved_run import find_stores, names_of, no_run_at, runs_among
from kerasx.checkpoints._verify import keras_file_faults
from kerasx.cli import _facts, _trials
from kerasx.cli._facts import Facts
from kerasx.cli._text import plain, print_table

_COLOURS = {"running": "cyan", "paused": "yellow", "finished": "green"}


def run(path: str, as_json: bool) -> None:
    found = _reading.read(_describe, path, None)
    if as_json:
        print(json.dumps(_jsonable(found), indent=2))
    elif isinstance(found, list):
        _print_runs(found)
    else:
        _print_run(found)


def _describe(path: AnyPath) -> Facts | list[Facts]:
    files = _trials.records_in(path.absolute())
    folders = [file.parent for file in files]
    runs = runs_among(
        [n for n in find_stores(path) if not any(is_below(n.folder, each) for each in folders)]
    )
    found = list(map(_facts.of_run, runs, names_of(runs)))
    if not (found or files):
        raise no_run_at(path)
    if len(found) == 1 and not files:
        is_running = found[0]["status"] == "running"
        faults = (
            n
            for store in runs[0].stores
            for n in keras_file_faults(store, is_running, only_best=True)
        )
        return {**found[0], "faults": list(faults)}
    return found + list(map(_facts.of_trial, _trials.read_all(files)))


def _print_run(facts: Facts) -> None:
    phases = facts["phases"]
    lines = [("Run", facts["path"]), ("Status", _status(facts)), ("Progress", _progress(facts))]
    if len(phases) > 1:
        lines += _phase_lines(phases)
    lines += [("Best", _best(each, len(phases) > 1)) for each in facts["bests"]]
    lines += [("Fault", each) for each in facts["faults"]]
    if steps := [f"{restart['step']:,}" for each in phases for restart in each["restarts"]]:
        listed = ", ".join(["..."] * (len(steps) > 5) + steps[-5:])
        lines.append(("Restarts", f"{len(steps)}, at step {listed}"))
    for each in facts["earlier_runs"]:
        set_aside = f"{each['steps']:,} steps, in {each['path']}; set aside for: {each['reason']}"
        lines.append((f"Earlier run {each['run']}", set_aside))
    lines += [("Set aside", each) for each in facts["rewinds"] if "rewound-" in each]
    lines += _recovery_lines(facts["events"])
    if facts["status"] == "diverged":
        at = facts["diverged_at"]
        when = f"by step {at['step']:,}, in epoch {at['epoch'] + bool(at['batch']):,}"
        lines.append(
            (
                "Diverged",
                when + ". `kerasx rewind` goes back to a state below" * bool(facts["checkpoints"]),
            )
        )
    if facts["saved_at"]:
        lines.append(("Saved", f"{datetime.datetime.fromtimestamp(facts['saved_at']):%F %T}"))
    elif facts["checkpoints"]:
        lines.append(("Note", "kerasx 0.1.0 did not record restarts, or whether a run finished"))
    lines += [(n.capitalize(), _joined(facts[n])) for n in ("backend", "metadata") if facts[n]]
    print_table(lines)
    if states := facts["checkpoints"]:
        print()
        _print_states(states, facts["bests"], len(phases) > 1)


def _recovery_lines(events: list[Facts]) -> list[tuple[str, str]]:
    skips = [each for each in events if each["kind"] == "skip"]
    rollbacks = (f"at step {n['step']:,}: {n['cause']}" for n in events if n["kind"] == "rollback")
    count = f"{len(skips):,} batch{'es' * (len(skips) > 1)}"
    firsts = (f"{count}, first at step {each['step']:,}: {each['cause']}" for each in skips[:1])
    return [*(("Skipped", each) for each in firsts), *(("Rolled back", n) for n in rollbacks)]


def _phase_lines(phases: list[Facts]) -> list[tuple[str, str]]:
    """A series of fits of one compiled model gets one line."""
    firsts = [n for n, each in enumerate(phases) if not (n and each["continues_series"])]
    return [
        (
            f"Phase {end}" if end == first + 1 else f"Phases {first + 1}-{end}",
            _progress(phases[end - 1]),
        )
        for first, end in zip(firsts, [*firsts[1:], len(phases)], strict=True)
    ]


def _print_states(states: list[Facts], bests: list[Facts], has_phases: bool) -> None:
    logs = list(dict.fromkeys(["loss", *(each["monitor"] for each in bests)]))
    logs = [name for name in logs if any(name in each["logs"] for each in states)]
    stores = {each["path"]: each["path"].replace("\\", "/").split("/")[-2:-1] for each in states}
    has_stores = len(set(map(tuple, stores.values()))) > 1
    rows = [
        [
            *[each["phase"]] * has_phases,
            f"{each['epoch']}+{each['batch']}" if each["batch"] else each["epoch"],
            f"{each['step']:,}",
            *map(each["logs"].get, logs),
            filesize.decimal(each["bytes"]),
            *stores[each["path"]] * has_stores,
            "best" if any(best["path"] == each["path"] for best in bests) else "",
        ]
        for each in states
    ]
    print_table(
        rows, [*["phase"] * has_phases, "epoch", "step", *logs, "size", *["in"] * has_stores, ""]
    )


def _print_runs(runs: list[Facts]) -> None:
    """A project's trials come with the best first."""
    has_ranks = any(each.get("rank") for each in runs)
    projects = {
        each["path"]: posixpath.dirname(each["path"]) if "rank" in each else "" for each in runs
    }
    rows = [
        [
            *["1 (best)" if each.get("rank") == 1 else each.get("rank")] * has_ranks,
            each["path"],
            _status(each),
            f"{each['epoch']}/{each['epochs']}" if each["epochs"] else each["epoch"],
            each["best"] and _best(each["best"]),
            _joined(
                _trials.without_tuners_own(each.get("hyperparameters", {})) or each["metadata"]
            ),
        ]
        for each in sorted(runs, key=lambda n: (projects[n["path"]], n.get("rank") or math.inf))
    ]
    print_table(rows, [*["rank"] * has_ranks, "run", "status", "epoch", "best", "settings"])


def _status(facts: Facts) -> Text:
    return Text(facts["status"], _COLOURS.get(facts["status"], "red"))


def _progress(facts: Facts) -> str:
    total = f" of {facts['epochs']:,}" if facts["epochs"] else ""
    within = f", then batch {facts['batch']:,} of the next" if facts["batch"] else ""
    return f"epoch {facts['epoch']:,}{total}{within}, step {facts['step']:,}"


def _best(best: Facts, has_phases: bool = False) -> str:
    where = "" if best["epoch"] is None else f" at epoch {best['epoch']:,}"
    phase = f" of phase {best['phase']}" if has_phases and where else ""
    spread = f" +/- {best['spread']:.2g}" if "spread" in best else ""
    return f"{best['monitor']} {best['value']:.4g}{spread}{where}{phase}"


def _joined(value: Any) -> Any:
    is_named = isinstance(value, Mapping)
    return ", ".join(f"{name}={plain(each)}" for name, each in value.items()) if is_named else value


def _jsonable(value: Any) -> Any:
    """Strict JSON has no NaN, and only text as keys."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
