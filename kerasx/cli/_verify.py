"""`kerasx verify`."""

from pathlib import Path

from kerasx.checkpoints import _reading
from kerasx.checkpoints._saved_run import SEARCH_DEPTH, find_stores, no_run_at
from kerasx.checkpoints._verify import faults_in
from kerasx.cli import _facts
from kerasx.cli._text import counted, say


def run(path: str) -> int:
    count, faults = _reading.read(_check, path, None)
    for fault in faults:
        say(fault)
    if not faults:
        say(f"All checksums hold, in {counted(count, 'state')}.")
    return int(bool(faults))


def _check(path: str) -> tuple[int, list[str]]:
    # A trial's stores lie deeper than a folder of runs is searched.
    projects = _facts.projects_in(Path(path).absolute())
    if (
        not (stores := find_stores(Path(path), SEARCH_DEPTH * (2 if projects else 1)))
        and not projects
    ):
        raise no_run_at(path)
    faults = [fault for store in stores for fault in faults_in(store)]
    return sum(len(store.states()) for store in stores), list(dict.fromkeys(faults))
