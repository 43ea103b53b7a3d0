"""Decides what a `fit` starts from: a state, another program's checkpoint, or nothing."""

import collections
import contextlib
import dataclasses
import shutil
import uuid
from collections.abc import Sequence
from typing import Any

from kerasx._messages import warn
from kerasx.checkpoints import _foreign, _phases
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._destination import Destination
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._phases import Signature, Visit
from kerasx.checkpoints._storage import _paths, _store
from kerasx.checkpoints._storage._format import DamagedError
from kerasx.checkpoints._storage._paths import AnyPath
from kerasx.checkpoints._storage._writer import Writer


@dataclasses.dataclass
class Start:
    """What the folders hold for one `fit`.

    Attributes:
        next_leg: The first leg of the phase that this process has not met yet.
        state: The newest sound state of its phase.
        foreign: The checkpoint of Keras or TensorFlow 2 that it takes over.
        has_later_phases: Whether the run has gone on to another phase, so that this one is over.
        is_followed: Whether a later phase has begun, even if it has saved nothing yet.
    """

    run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    phase: int = 0
    next_leg: int = 0
    state: AnyPath | None = None
    foreign: Checkpoint | None = None
    has_later_phases: bool = False
    is_followed: bool = False

    def fields(self, root: AnyPath) -> dict[str, Any]:
        """Returns the fields to send to other processes.

        The paths are relative, because each process has its own way to the folder.
        """
        fields = dict(vars(self))
        if self.foreign:
            path = _paths.relative(self.foreign.path, root)
            fields["foreign"] = {**vars(self.foreign), "path": path}
        return {**fields, "state": self.state and _paths.relative(self.state, root)}

    @classmethod
    def from_fields(cls, fields: dict[str, Any], root: AnyPath) -> "Start":
        state, foreign = fields["state"], fields["foreign"]
        if foreign:
            foreign = Checkpoint(**{**foreign, "path": _paths.normal(root / foreign["path"])})
        state = state and _paths.normal(root / state)
        return cls(**{**fields, "state": state, "foreign": foreign})


def find(destinations: Sequence[Destination], visit: Visit | None, is_own_loop: bool) -> Start:
    """What the folders hold, as far as `resume` lets the run go on from it. Changes nothing.

    Without a `visit`, the folders are for this one `fit`. A script's own loop can't be resumed.
    """
    resume = _agreed_resume(destinations)
    if resume == "overwrite":
        return Start()
    stores = [each.store for each in destinations]
    if not resume:
        for each in destinations:
            if each.store.states() or _foreign_checkpoints(each):
                raise CheckpointError(
                    f"{each.filepath.text!r} already holds a run, and `resume` is False. Use "
                    'another folder, `resume=True` to go on, or `resume="overwrite"`.'
                )
        _warn_of_what_is_passed_over(destinations)
        return Start()
    for store in stores:
        store.check_origin()
    if paths := _store.states_of_one_run(stores):
        return _among(paths, destinations, visit, is_own_loop)
    if is_own_loop:
        return Start()
    files = [file for each in destinations for file in _foreign_checkpoints(each)]
    _warn_of_what_is_passed_over(destinations)
    return Start(foreign=_foreign.newest_whole(sorted(files, key=lambda each: each.epoch)))


def _among(
    paths: list[AnyPath],
    destinations: Sequence[Destination],
    visit: Visit | None,
    is_own_loop: bool,
) -> Start:
    by_phase = collections.defaultdict(list)
    for path in reversed(paths):
        by_phase[_store.age_of(path).phase].append(path)
    count = max(by_phase) + 1

    def signature(phase: int) -> Signature | None:
        state = next(_store.readable_states(by_phase[phase]), None)
        saved = state and state.content.get("signature")
        return Signature(*saved) if saved else None

    newest = next(_store.readable_states(reversed(paths)), None)
    start = Start((newest or next(_store.sound_states(paths))).content["run"])
    if is_own_loop:
        start.phase = count
    elif visit:
        earlier = _phases.visits_to(start.run, [each.store for each in destinations])
        _phases.place(visit, earlier, signature, count)
        start.phase, start.next_leg = visit.phase, visit.next_leg
    start.has_later_phases = start.phase < count - 1
    with contextlib.suppress(DamagedError):
        origins = filter(None, (each.store.origin() for each in destinations))
        start.is_followed = any(each.get("phase", 0) > start.phase for each in origins)
    try:
        state = next(_store.sound_states(by_phase[start.phase]), None)
    except _store.AllDamagedError as damage:
        if not start.has_later_phases:
            raise
        warn(f"The end of phase {start.phase + 1} is lost, but later phases are saved. {damage}")
    else:
        start.state = state.path if state else None
    return start


def likely_epoch(filepath: Filepath) -> int:
    """Returns the epoch at which `find` will start, barring phases or a damaged checkpoint."""
    Writer.settle()
    _paths.await_uploads(filepath.store_folder)
    if states := _store.Store(filepath.store_folder).states():
        age = _store.age_of(states[-1])
        return 0 if age.phase else age.epoch
    return max((each.epoch for each in _foreign.at(filepath)), default=0)


def _agreed_resume(destinations: Sequence[Destination]) -> bool | str:
    folders = [destination.store.folder.resolve() for destination in destinations]
    if len(set(folders)) < len(folders):
        paths = [destination.filepath.text for destination in destinations]
        raise ValueError(f"Each ModelCheckpoint needs a `filepath` of its own. Received: {paths}")
    for folder in folders:
        if not folder.is_dir() and folder.is_file():
            raise ValueError(
                "A `filepath` that doesn't end in `.keras`, `.weights.h5` or `.h5` is a folder, "
                f"but {folder} is a file."
            )
    choices = [destination.resume for destination in destinations]
    if len(set(choices)) > 1:
        raise ValueError(
            f"The checkpoints of one `fit` must have the same `resume`. Received: {choices}"
        )
    return choices[0]


def _foreign_checkpoints(destination: Destination) -> list[Checkpoint]:
    store = destination.store
    if store.exists():
        # Any later file is kerasx's own, from a save that a kill cut short.
        source = _foreign.from_origin(store.folder, store.origin())
        return [source] if source else []
    return _foreign.at(destination.filepath, destination.schedule.every_n_batches is not None)


def _warn_of_what_is_passed_over(destinations: Sequence[Destination]) -> None:
    own = {destination.store.folder for destination in destinations}
    for destination in destinations:
        filepath = destination.filepath
        if destination.store.exists():
            continue
        if "epoch" not in filepath.fields and (paths := sorted(filepath.matches())):
            warn(
                f"{paths[0]} has no state beside it and no epoch in its name, so the run doesn't "
                f"go on from it, and may replace it; a copy is kept in {destination.store.folder}. "
                "`initial_value_threshold` gives a value to beat."
            )
        stem = destination.store.folder.name.partition("epoch")[0] + "epoch"
        for other in filepath.root.glob("*.state") if filepath.has_keras_files else ():
            if other not in own and other.name.startswith(stem):
                warn(f"The run in {other} has another `filepath`, so this one starts afresh.")


def keep_foreign_file(destination: Destination) -> None:
    """Copies a file that kerasx didn't write, and that its first save would replace."""
    if not destination.filepath.fields and not destination.store.exists():
        for path in destination.filepath.matches():
            storage, copy = (
                destination.store.storage,
                destination.store.folder / f"{path.name}.before",
            )
            with storage.staging(copy) as staged:
                shutil.copyfile(_paths.fetch(path), staged)
                storage.put(staged, copy)
