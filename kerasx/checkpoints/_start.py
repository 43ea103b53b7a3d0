"""Decides what a `fit` starts from: a state, another program's checkpoint, or nothing."""

import shutil
from collections.abc import Sequence

from kerasx._messages import warn
from kerasx.checkpoints import _codec, _foreign, _store
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._filepath import Filepath
from kerasx.checkpoints._format import State
from kerasx.checkpoints._series import Series
from kerasx.checkpoints._writer import Writer


def find(all_series: Sequence[Series]) -> State | Checkpoint | None:
    """What the folders hold, as far as `resume` lets the run go on from it. Changes nothing."""
    resume = _agreed_resume(all_series)
    if resume == "overwrite":
        return None
    stores = [series.store for series in all_series]
    if not resume:
        for series in all_series:
            if series.store.states() or _foreign_checkpoints(series):
                raise CheckpointError(
                    f"{series.filepath.text!r} already holds a run, and `resume` is False. Use "
                    'another folder, `resume=True` to go on, or `resume="overwrite"`.'
                )
        _warn_of_what_is_passed_over(all_series)
        return None
    for store in stores:
        store.check_origin()
    if state := next(_store.sound_states(reversed(_store.states_of_one_run(stores))), None):
        return state
    files = [each for series in all_series for each in _foreign_checkpoints(series)]
    _warn_of_what_is_passed_over(all_series)
    return _foreign.newest_whole(sorted(files, key=lambda each: each.epoch))


def likely_epoch(filepath: Filepath) -> int:
    """Where `find` will start, unless the newest checkpoint is damaged."""
    Writer.settle()
    if states := _store.Store(filepath.store_folder).states():
        return _store.age_order(states[-1])[0]
    return max((each.epoch for each in _foreign.at(filepath)), default=0)


def erase(series: Series) -> None:
    """Deletes a run's states, and the Keras files that they record as kerasx's own."""
    for state in _store.readable_states(series.store.states()):
        series.delete_files(set(_codec.decode(state.content["series"]["."])["files"]))
    series.store.keep_only([])


def _agreed_resume(all_series: Sequence[Series]) -> bool | str:
    folders = [series.store.folder.resolve() for series in all_series]
    if len(set(folders)) < len(folders):
        paths = [series.filepath.text for series in all_series]
        raise ValueError(f"Each ModelCheckpoint needs a `filepath` of its own. Received: {paths}")
    for folder in folders:
        if folder.is_file():
            raise ValueError(
                "A `filepath` that doesn't end in `.keras`, `.weights.h5` or `.h5` is a folder, "
                f"but {folder} is a file."
            )
    choices = [series.resume for series in all_series]
    if len(set(choices)) > 1:
        raise ValueError(
            f"The checkpoints of one `fit` must have the same `resume`. Received: {choices}"
        )
    return choices[0]


def _foreign_checkpoints(series: Series) -> list[Checkpoint]:
    store = series.store
    if store.exists():
        # Any later file is kerasx's own, from a save that a kill cut short.
        source = _foreign.from_origin(store.folder, store.origin())
        return [source] if source else []
    return _foreign.at(series.filepath, series.schedule.every_n_batches is not None)


def _warn_of_what_is_passed_over(all_series: Sequence[Series]) -> None:
    own = {series.store.folder for series in all_series}
    for series in all_series:
        filepath = series.filepath
        if series.store.exists():
            continue
        if "epoch" not in filepath.fields and (paths := sorted(filepath.matches())):
            warn(
                f"{paths[0]} has no state beside it and no epoch in its name, so the run doesn't "
                f"go on from it, and may replace it; a copy is kept in {series.store.folder}. "
                "`initial_value_threshold` gives a value to beat."
            )
        stem = series.store.folder.name.partition("epoch")[0] + "epoch"
        for other in set(filepath.root.glob("*.state")) - own:
            if filepath.has_keras_files and other.name.startswith(stem):
                warn(f"The run in {other} has another `filepath`, so this one starts afresh.")


def keep_foreign_file(series: Series) -> None:
    """Copies a file that kerasx didn't write, and that its first save would replace."""
    if not series.filepath.fields and not series.store.exists():
        for path in series.filepath.matches():
            shutil.copy2(path, series.store.folder / f"{path.name}.before")
