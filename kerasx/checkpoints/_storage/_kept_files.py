"""The Keras files as they were at a state, for when later ones have taken their names."""

from collections.abc import Iterable
from pathlib import Path

from kerasx.checkpoints._storage import _commit

FOLDER = "kept"


class KeptFiles:
    """The Keras files kept for some states, as links where the file system has them.

    Files are named by their paths below `root`.
    """

    def __init__(self, store: Path, root: Path) -> None:
        self._store, self._folder, self._root = store, store / FOLDER, root

    def keep(self, state: str, files: Iterable[str]) -> None:
        if (self._folder / state).exists():
            return
        with _commit.committing(self._folder / state, self._store) as staged:
            staged.mkdir()
            for file in files:
                if (self._root / file).is_file():
                    (staged / file).parent.mkdir(parents=True, exist_ok=True)
                    _commit.link((self._root / file).resolve(), staged / file)

    def put_back(self, state: str) -> None:
        """Puts a state's Keras files back, and removes those kept only for other states."""
        if not (own := self._folder / state).exists():
            return
        kept = (each for each in self._folder.glob("*/**/*") if each.is_file())
        for file in {Path(*each.relative_to(self._folder).parts[1:]) for each in kept}:
            target = self._root / file
            if not (own / file).exists():
                target.unlink(missing_ok=True)
            elif not (target.exists() and target.samefile(own / file)):
                # The file may be a link to another file system.
                workspace = self._store if target.resolve().parent == self._root else None
                with _commit.committing(target.resolve(), workspace) as staged:
                    _commit.link(own / file, staged)

    def release(self, state: str) -> None:
        if (self._folder / state).exists():
            _commit.remove(self._folder / state, self._store)

    def keep_only(self, states: Iterable[str]) -> None:
        for name in {each.name for each in self._folder.glob("*")} - set(states):
            self.release(name)
