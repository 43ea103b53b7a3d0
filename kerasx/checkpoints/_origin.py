"""How a phase began, which matters until its first state is saved."""

from collections.abc import Collection, Sequence
from pathlib import Path

from kerasx._model import _processes
from kerasx.checkpoints import _foreign
from kerasx.checkpoints._destination import Destination
from kerasx.checkpoints._start import Start
from kerasx.checkpoints._state import _workers
from kerasx.checkpoints._state._csv_rows import CSVRows
from kerasx.checkpoints._state._tracking import Tracked
from kerasx.checkpoints._storage import _codec
from kerasx.checkpoints._storage._format import DamagedError


def write(
    destinations: Sequence[Destination],
    start: Start,
    tracked: Tracked,
    saved: Collection[str] | None,
    epoch: int,
) -> None:
    """Notes what the CSV logs held, and takes them back there if the phase has no state yet.

    `saved` names what the state holds, if there is one, and `epoch` is where the run goes on.
    """
    logs = {name: each for name, each in tracked.adapters.items() if isinstance(each, CSVRows)}
    for name, log in logs.items() if _processes.is_chief() else ():
        log.drop_rows({row for n in destinations for row in n.store.notes.get("rewound_rows", ())})
        if start.foreign or (saved is not None and name not in saved):
            log.keep_rows_before(epoch)
    for destination in destinations:
        if _processes.is_chief():
            _write(destination, start, logs, epoch)
        if isinstance(file := destination.store.origin_file, Path):
            _workers.check_shared(file)


def _write(destination: Destination, start: Start, logs: dict[str, CSVRows], epoch: int) -> None:
    store = destination.store
    try:
        origin = store.origin() if destination.resume is True else None
    except DamagedError:
        origin = None
    if origin and (start.state or start.has_later_phases):
        return
    if origin and origin.get("phase", 0) == start.phase:
        for name in logs.keys() & origin["logs"].keys():
            logs[name].load_state_dict({**_codec.decode(origin["logs"][name]), "epoch": epoch})
    rows = {name: log.state_dict() for name, log in logs.items() if not start.state}
    source = _foreign.to_origin(store.folder, start.foreign)
    store.write_origin({**source, "phase": start.phase, "logs": _codec.encode(rows, "logs")})
