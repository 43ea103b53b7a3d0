"""Where a run's files last: in their folder, or in a bucket that a local folder stands in for.

All the other code reads and writes local files, and tells the storage when it does.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Limits:
    """How many seconds to wait for a bucket: in an outage, and when the process is to end."""

    outage: float = 1800
    deadline: float = 25


class Storage:
    """The local disk. A committed file is safe there, so these methods have nothing to do."""

    def for_reading(self, path: Path, store: Path) -> tuple[Path, bool]:
        """Where to read the run at `path`, whose states are in `store`, and whether to refresh."""
        return path, False

    def refresh(self, folder: Path, depth: float = 0) -> None:
        """Updates a folder from the storage: its states, and `depth` levels of other folders."""

    def fetch(self, *paths: Path) -> None:
        """Makes files, or all in folders, readable. Before that, only their names are sure."""

    def claim(self, folder: Path, root: Path, limits: Limits) -> Callable[[], None]:
        """Makes this process the one writer of `folder`, and of its Keras files below `root`.

        Returns what ends that.
        """
        return lambda: None

    def publish(self) -> None:
        """Starts to send everything that has been committed or deleted to the storage."""

    def wait(self, stopped_at: Callable[[], float | None] = lambda: None) -> None:
        """Publishes, and waits until that is done.

        `stopped_at` tells the monotonic time at which the process was told to end, if it was.
        """

    def report(self) -> None:
        """Raises, or warns of, what has gone wrong in the background."""

    def spare_disk(self, files: Sequence[Path]) -> list[Path]:
        """Frees the room of old Keras files, given oldest first. Returns those that are lost."""
        return []

    def name_of(self, path: Path) -> Path | str:
        """Returns the path or URL by which users know a local path."""
        return path


LOCAL = Storage()
# This maps each local mirror folder to the storage that it stands in for.
mirrors: dict[Path, Storage] = {}


def storage_of(path: Path) -> Storage:
    return next(
        (each for folder, each in list(mirrors.items()) if path.is_relative_to(folder)), LOCAL
    )


def fetch(*paths: Path) -> None:
    """Makes the paths readable. They must all belong to one storage."""
    if paths:
        storage_of(paths[0]).fetch(*paths)
