"""The keys of a run's objects. They are its files' paths, with two exceptions.

A bucket has no links, so the states' pieces lie in two pools beside them. It has no renames either,
so a folder exists only once its last object does: a state's JSON, or a marker for kept files.
"""

import re
from pathlib import PurePosixPath as Key

from kerasx.checkpoints._storage import _commit, _format, _kept_files, _pieces, _store

POOLS = (f"{_pieces.FOLDER}-a", f"{_pieces.FOLDER}-b")
_MARKER = "kerasx.whole"


def is_own_folder(name: str) -> bool:
    return name in (*POOLS, _kept_files.FOLDER) or _store.is_state_name(name)


def is_local_only(name: str) -> bool:
    return name == _store.LOCK or name.startswith(_commit.TEMPORARY)


def bundle_of(key: Key) -> Key | None:
    """The state, or the folder of kept files, that a file is in."""
    return next((each for each in reversed(key.parents) if _store.is_state_name(each.name)), None)


def is_kept(bundle: Key) -> bool:
    return bundle.parent.name == _kept_files.FOLDER


def last_of(bundle: Key) -> Key:
    return bundle / (_MARKER if is_kept(bundle) else _format.DOCUMENT)


def store_of(key: Key) -> Key | None:
    """The store that an object is part of, if it is part of a bundle or a pool."""
    if bundle := bundle_of(key):
        return bundle.parents[is_kept(bundle)]
    is_piece = key.parent.name in POOLS and re.fullmatch(r"[0-9a-f]{32}\.\w+", key.name)
    return key.parents[1] if is_piece else None


def object_for(file: Key, state: Key, pool: str) -> Key:
    return state.parent / pool / file.name if file.parent == state / _pieces.FOLDER else file
