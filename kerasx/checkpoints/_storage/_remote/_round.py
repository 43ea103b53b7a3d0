"""Takes a bucket from one sound picture of a run to the next, so that a kill may come anywhere."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pathlib import PurePosixPath as Key

from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage import _format, _store
from kerasx.checkpoints._storage._remote import _layout
from kerasx.checkpoints._storage._remote._bucket import Bucket
from kerasx.checkpoints._storage._remote._contents import Contents, text_of
from kerasx.checkpoints._storage._seam import Limits

# A file is uploaded from a local link, is copied from another file in the bucket, or is deleted.
Change = Path | Key | None
Step = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Claim:
    """A process's right to write in `folder`, which lasts while the lock there holds its token."""

    folder: Key
    root: Key
    limits: Limits
    token: bytes

    @property
    def lock(self) -> Key:
        return self.folder / _store.LOCK


@dataclasses.dataclass
class Round:
    """One batch of changes to a bucket.

    Its steps may be tried again. Each takes what it has done out of `changes`.
    """

    bucket: Bucket
    contents: Contents
    changes: dict[Key, Change]
    claims: Iterable[Claim]
    is_urgent: bool = False  # A round is urgent when the process is about to end.
    # These files, and these newest or best states, are not in the bucket yet.
    unsent: list[Key] = dataclasses.field(default_factory=list)

    def steps(self, is_behind: Callable[[], bool]) -> Iterator[Step]:
        """Yields the steps in order: each file before the state that names it, deletions last."""
        bundles: dict[Key | None, list[Key]] = collections.defaultdict(list)
        for key in (key for key, source in self.changes.items() if source):
            bundles[_layout.bundle_of(key)].append(key)
        files = bundles.pop(None, [])
        kept = [each for each in bundles if each and _layout.is_kept(each)]
        states = sorted((n for n in bundles if n and n not in kept), key=_store.age_of)
        origins = [key for key in files if key.name == _store.ORIGIN]
        # A tuner's JSON files say what is finished, so they are sent after what they describe.
        records = [key for key in files if key.suffix == ".json" and key not in origins]
        others = [key for key in files if key.suffix != ".json"]
        needed = self._needed(states)
        spare = [each for each in states if each not in needed]
        late = self._old_files(others, needed) if self.is_urgent else []
        self.unsent = [*others, *needed]

        yield from self._sending(origins)
        for folder in kept:
            yield functools.partial(self._send_kept, folder, bundles[folder])
        yield from self._sending(key for key in others if key not in late)
        for state in needed:
            yield functools.partial(self._send_state, state, bundles[state])
            self.unsent.remove(state)
        yield from self._sending(late)
        yield from self._sending(sorted(records, key=lambda key: -len(key.parts)))
        while spare and not is_behind():
            yield functools.partial(self._send_state, state := spare.pop(), bundles[state])
        yield functools.partial(self._delete, {n.parent for n in states}, {n.parent for n in spare})

    def check_claims(self) -> None:
        for claim in self.claims:
            try:
                is_held = self.bucket.read(text_of(claim.lock)) == claim.token
            except FileNotFoundError:
                is_held = False
            if not is_held:
                raise CheckpointError(
                    f"Another process has taken over or deleted the run in "
                    f"{self.bucket.url(text_of(claim.folder))}, so this one has stopped saving."
                )

    def _needed(self, states: list[Key]) -> list[Key]:
        """Returns each store's newest state, and those it names as the best or as a phase's end."""
        needed = set()
        for store, state in {each.parent: each for each in states}.items():
            record = self._content_of(state).get("series", {}).get(".", {})
            named = [record.get("best_state"), *record.get("earlier_states", ())]
            needed |= {state, *(store / name for name in named if name)}
        return [each for each in states if each in needed]

    def _old_files(self, files: list[Key], states: list[Key]) -> list[Key]:
        """The Keras files of past epochs, newest first. A restart can do without them."""
        records = (n for each in states for n in self._content_of(each).get("series", {}).values())
        bests = {each["best_file"] for each in records if each["best_file"]}
        times = {
            key: link.stat().st_mtime_ns
            for key in files
            if isinstance(link := self.changes[key], Path) and key not in self.contents.objects
            if any(
                key.is_relative_to(n.root) and not key.is_relative_to(n.folder) for n in self.claims
            )
            if not any(f"/{key}".endswith(f"/{best}") for best in bests)
        }
        return sorted(times, key=times.__getitem__, reverse=True)[1:]

    def _sending(self, files: Iterable[Key]) -> Iterator[Step]:
        return (functools.partial(self._send_file, key) for key in files)

    def _send_file(self, file: Key) -> None:
        self._write(file, file)
        self._note_sent({file: file})
        if file in self.unsent:
            self.unsent.remove(file)

    def _send_kept(self, folder: Key, files: list[Key]) -> None:
        self._mark_partial(folder)
        for file in files:
            self._write(file, file)
        self._remove(folder / _layout.MARKER)
        self._note_sent({file: file for file in files})

    def _send_state(self, state: Key, files: list[Key]) -> None:
        contents, document = self.contents, state / _format.DOCUMENT
        if state in contents.pools:  # The bucket has another state of the same name.
            self._remove(document)
            self._forget(key for key in contents.objects if key.is_relative_to(state))
        pool = contents.next_pool(state.parent)
        objects = {file: _layout.object_for(file, state, pool) for file in files}
        for file, key in objects.items():
            is_there = key != file and key in contents.stamps and key not in contents.suspects
            if not (is_there or file == document):
                self._write(file, key)
                contents.suspects.discard(key)
        self.check_claims()
        text = _format.document_text({**self._content_of(state), "pool": pool})
        contents.stamps[document] = self.bucket.write(text_of(document), text.encode())
        contents.pools[state] = pool
        self._note_sent(objects)

    def _delete(self, stores: set[Key], lacking: set[Key]) -> None:
        """Deletes what is outdated. A store `lacking` its fall-back keeps its newest old state."""
        contents = self.contents
        doomed = {key: _layout.bundle_of(key) for key in self.changes if not self.changes[key]}
        outdated = set(doomed.values())
        spared = [[n for n in contents.states_in(store) if n in outdated][-1:] for store in lacking]
        doomed = {key: bundle for key, bundle in doomed.items() if [bundle] not in spared}
        remaining = set(map(_layout.bundle_of, contents.objects.keys() - doomed))
        for key, bundle in doomed.items():
            if bundle is None:
                self._remove(key)
            elif bundle not in remaining and not _layout.is_kept(bundle):
                self._remove(bundle / _format.DOCUMENT)
            elif bundle not in remaining and key in contents.stamps:
                self._mark_partial(bundle)
        self._forget(doomed)
        for store in stores | set(filter(None, map(_layout.store_of, doomed))):
            for key in contents.unused_in(store):
                self._remove(key)
        for key in doomed:
            del self.changes[key]

    def _mark_partial(self, folder: Key) -> None:
        if (marker := folder / _layout.MARKER) not in self.contents.stamps:
            self.contents.stamps[marker] = self.bucket.write(text_of(marker), b"\n")

    def _content_of(self, state: Key) -> dict:
        link = self.changes[state / _format.DOCUMENT]
        assert isinstance(link, Path)
        return _format.read_document(link)

    def _write(self, file: Key, key: Key) -> None:
        source = self.changes[file]
        assert source
        self.contents.stamps[key] = self.bucket.write(
            text_of(key), source if isinstance(source, Path) else text_of(source)
        )

    def _remove(self, key: Key) -> None:
        if key in self.contents.stamps:
            self.bucket.delete(text_of(key))
            del self.contents.stamps[key]
            if key.name == _format.DOCUMENT:
                self.contents.pools.pop(key.parent, None)

    def _forget(self, files: Iterable[Key]) -> None:
        for file in list(files):
            self.contents.objects.pop(file, None)

    def _note_sent(self, objects: dict[Key, Key]) -> None:
        self.contents.objects.update(objects)
        for file in objects:
            discard(self.changes.pop(file))


def discard(change: Change) -> None:
    if isinstance(change, Path):
        change.unlink()
