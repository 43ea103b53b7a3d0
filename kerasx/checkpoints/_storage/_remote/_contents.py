"""What this process knows a bucket to hold."""

import concurrent.futures
import dataclasses
import threading
from pathlib import PurePosixPath as Key

from kerasx.checkpoints._storage import _store
from kerasx.checkpoints._storage._remote import _layout
from kerasx.checkpoints._storage._remote._bucket import Bucket, Stamp

THREADS = 8


@dataclasses.dataclass
class Contents:
    """What a bucket is known to hold. Whoever changes this record must hold its lock.

    Attributes:
        stamps: The objects.
        objects: For each file of the mirror, its object.
        pools: For each state, the pool that has its pieces.
        suspects: Objects in pools that a damaged state had, which no new state may rely on.
    """

    stamps: dict[Key, Stamp] = dataclasses.field(default_factory=dict)
    objects: dict[Key, Key] = dataclasses.field(default_factory=dict)
    pools: dict[Key, str] = dataclasses.field(default_factory=dict)
    suspects: set[Key] = dataclasses.field(default_factory=set)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def states_in(self, store: Key) -> list[Key]:
        """Returns a store's states, oldest first."""
        return sorted((each for each in self.pools if each.parent == store), key=_store.age_of)

    def next_pool(self, store: Key) -> str:
        """Returns the pool for the next state, so that the two newest have no object in common."""
        used = [self.pools[each] for each in self.states_in(store)[-1:]]
        return next(pool for pool in _layout.POOLS if pool not in used)

    def unused_in(self, store: Key) -> list[Key]:
        """The store's objects that no file stands for: outdated, or from a broken upload."""
        unused = self.stamps.keys() - set(self.objects.values())
        own = (key for key in unused if _layout.store_of(key) == store)
        return sorted(own, key=lambda key: key.name == _layout.MARKER)


def list_tree(bucket: Bucket, top: Key, depth: float) -> dict[Key, Stamp | None]:
    """Lists the files that `is_listed` accepts. A folder that isn't entered has no stamp."""
    found: dict[Key, Stamp | None] = {}
    folders = [top]
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        while folders:
            listings = pool.map(bucket.list, map(text_of, folders))
            entries = {
                folder / name: stamp
                for folder, listing in zip(folders, listings, strict=True)
                for name, stamp in listing.items()
            }
            inner = (key for key, stamp in entries.items() if stamp is None)
            folders = [key for key in inner if is_listed(key / "_", top, depth)]
            found.update({key: entries[key] for key in entries.keys() - folders})
    return found


def is_listed(key: Key, top: Key, depth: float) -> bool:
    """Whether a file is at most `depth` folders below `top`, or in a state's folder there."""
    if not key.parent.is_relative_to(top):
        return False
    folders = key.parts[len(top.parts) : -1]
    first_own = next((n for n, name in enumerate(folders) if _layout.is_own_folder(name)), None)
    return (len(folders) if first_own is None else first_own) <= depth


def text_of(key: Key) -> str:
    return "/".join(key.parts)
