"""What a run remembers of one `filepath`. Each state holds it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from kerasx.checkpoints._storage import _codec


@dataclasses.dataclass
class FileVersion:
    """One Keras file as it was written.

    Attributes:
        state: The name of the state that was saved with it.
        checksum: An XXH3 of the whole file. Formats 1 to 3 have none.
    """

    state: str
    checksum: str = ""


@dataclasses.dataclass
class Record:
    """Keras files are named by their paths below the filepath's root, and come oldest first."""

    LISTS: ClassVar = ("files", "file_states", "file_checksums")

    monitor: str
    mode: str | None = None
    metadata: Any = None
    best: float | None = None
    best_state: str | None = None
    best_file: str | None = None
    files: dict[str, FileVersion] = dataclasses.field(default_factory=dict)
    # A subclass has written these to a bucket, and may add to them after a restart.
    other_files: list[str] = dataclasses.field(default_factory=list)
    batches_since_save: int = 0
    # This says whether the state that holds the record was also meant for this destination's store.
    was_due: bool = False
    # These are the last and the best states of the earlier phases.
    earlier_states: list[str] = dataclasses.field(default_factory=list)
    # This is the `monitor` that the `fit` began with, if a subclass has set another since.
    first_monitor: str | None = None

    @property
    def best_and_newest_file(self) -> list[str]:
        names = [self.best_file, next(reversed(self.files), None)]
        return [name for name in dict.fromkeys(names) if name in self.files]

    def switch_to(self, monitor: str) -> None:
        if monitor != self.monitor:
            self.first_monitor, self.monitor = self.first_monitor or self.monitor, monitor

    def encode(self, where: str, arrays: _codec.Arrays) -> dict[str, Any]:
        """The files go in three flat lists, so that a long one is written in pieces."""
        versions = self.files.values()
        lists = list(self.files), [n.state for n in versions], [n.checksum for n in versions]
        named = zip(self.LISTS, lists, strict=True)
        return {
            **_codec.encode({**vars(self), "files": []}, "record"),
            **{name: _codec.encode(each, f"{name}/{where}", arrays) for name, each in named},
        }

    @classmethod
    def decode(
        cls, node: dict[str, Any], state: str, with_files: bool, arrays: Mapping[str, Any] | None
    ) -> "Record":
        fields = _codec.decode({name: node[name] for name in node.keys() - cls.LISTS})
        lists: list[Any] = [node.get(name, []) if with_files else [] for name in cls.LISTS]
        names, states, checksums = _codec.decode(lists, arrays)
        # Earlier formats have only the names, so the files count as this state's.
        versions = map(FileVersion, states or [state] * len(names), checksums or [""] * len(names))
        return cls(**fields, files=dict(zip(names, versions, strict=True)))
