"""What is asked of the place where a run lasts. This is the local disk's answer."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from kerasx._storage import _commit, _file_systems
from kerasx._storage._lock import LOCK, Lock

# This tells the monotonic time at which the process was told to end, if it was.
StoppedAt = Callable[[], float | None]


@dataclasses.dataclass(frozen=True)
class Limits:
    """How many seconds to wait for a bucket: in an outage, and when the process is to end."""

    outage: float = 1800
    deadline: float = 25


class Claim(Protocol):
    """The right of one process to write in a folder."""

    @property
    def leftovers(self) -> Sequence[Any]:
        """The paths that the writer before was about to put or delete."""

    def check(self) -> None:
        """Raises if another process is known to have taken the folder."""

    def release(self) -> None: ...


class Storage:
    """Is told each thing that it is to put or delete. Reading goes through the paths."""

    def claim(self, folder: Any, limits: Limits) -> Claim:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_error:
            on_error.callback((lock := Lock(folder / LOCK)).release)
            _commit.check_file_system(folder)
            on_error.pop_all()
        return lock

    def fetch(self, paths: Sequence[Any]) -> list[Path]:
        """Returns local files with the contents of these."""
        return list(paths)

    def staging(self, target: Any, near: Any = None) -> contextlib.AbstractContextManager[Path]:
        """Gives a local path at which to write what is then `put`: in the folder `near`, if any."""
        target.parent.mkdir(parents=True, exist_ok=True)
        # A link, or a path that a subclass has chosen, may lead to another file system.
        is_near = near and near.stat().st_dev == target.parent.stat().st_dev
        return _commit.staging(target, near if is_near else None)

    def put(self, staged: Path, target: Any, can_wait: bool = False) -> None:
        """Makes a staged file the target. One that `can_wait` isn't needed for a restart."""
        _commit.commit(staged, target)

    def put_folder(self, staged: Path, target: Any, names: Sequence[str]) -> None:
        """Makes a staged folder the target. Of its files' `names`, the last vouches for all."""
        _commit.commit(staged, target)

    def copy(self, source: Any, target: Any, near: Any = None) -> None:
        """Copies a file that is never edited. On a disk, that is a link where there are links."""
        with self.staging(target, near) as staged:
            _commit.link(self.fetch([source])[0].resolve(), staged)
            self.put(staged, target)

    def delete(self, paths: Iterable[Any], below: Any) -> None:
        """Deletes files in this order, and the folders below `below` that this leaves empty."""
        for path in paths:
            _file_systems.delete_file(path)
            for folder in path.relative_to(below).parents[:-1]:
                with contextlib.suppress(OSError):
                    (below / folder).rmdir()

    def delete_folder(self, folder: Any, files: Sequence[Any]) -> None:
        """Deletes what `put_folder` has put. The file that vouches must be the first in `files`."""
        if set(filter(Path.is_file, folder.rglob("*"))) <= set(files):
            return _commit.remove(folder)
        # Somebody's own files stay, and the folder's name must be free for another state.
        aside = _file_systems.rename(folder, Path(f"{folder}.{uuid.uuid4().hex[:8]}"))
        self.delete((aside / each.relative_to(folder) for each in files), aside)

    # What is put on a disk is safe at once, so the rest has nothing to do there.

    def forget(self, folder: Any) -> None:
        """Reads a folder anew from now on, as another process has had its turn to write there."""

    def postpone(self, folder: Any, paths: Collection[Any]) -> None:
        """Names the files in a folder that a restart can do without, should time run out."""

    def start_sending(self) -> None:
        """Starts to carry out, in the background, what has been put and deleted."""

    def wait(self, stopped_at: StoppedAt = lambda: None, for_all: bool = True) -> None:
        """Waits until all that was put is safe, or else only until little enough is waiting."""

    def report(self) -> None:
        """Raises, or warns of, what has gone wrong in the background."""


DISK = Storage()
