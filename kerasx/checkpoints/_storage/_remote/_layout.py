"""The keys of a run's objects. They are its files' paths, with two exceptions.

A bucket has no links, so the states' pieces lie in two pools beside them. It has no renames either,
so a state exists only once its JSON does, and a folder of kept files has a marker while it changes.
"""

import re
from collections.abc import Container
from pathlib import PurePosixPath as Key

from kerasx.checkpoints._storage import _commit, _format, _kept_files, _pieces, _store
from kerasx.checkpoints._storage._pieces import POOLS

MARKER = "kerasx.partial"


def is_own_folder(name: str) -> bool:
    return name in (*POOLS, _kept_files.FOLDER) or _store.is_state_name(name)


def is_local_only(name: str) -> bool:
    return name == _store.LOCK or name.startswith(_commit.TEMPORARY)


def bundle_of(key: Key) -> Key | None:
    """The state, or the folder of kept files, that a file is in."""
    return next((each for each in reversed(key.parents) if _store.is_state_name(each.name)), None)


def is_kept(bundle: Key) -> bool:
    return bundle.parent.name == _kept_files.FOLDER


def is_whole(bundle: Key, objects: Container[Key]) -> bool:
    if is_kept(bundle):
        return bundle / MARKER not in objects
    return bundle / _format.DOCUMENT in objects


def is_set_aside(name: str) -> bool:
    return name.endswith(_store.DAMAGED) and _store.is_state_name(name.removesuffix(_store.DAMAGED))


def store_of(key: Key) -> Key | None:
    """The store that an object is part of, if it is part of a bundle or a pool."""
    if bundle := bundle_of(key):
        return bundle.parents[is_kept(bundle)]
    is_piece = key.parent.name in POOLS and re.fullmatch(r"[0-9a-f]{32}\.\w+", key.name)
    return key.parents[1] if is_piece else None


def object_for(file: Key, state: Key, pool: str) -> Key:
    return state.parent / pool / file.name if file.parent == state / _pieces.FOLDER else file
