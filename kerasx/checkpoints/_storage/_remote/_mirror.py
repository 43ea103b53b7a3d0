"""A local folder that stands in for a bucket."""

import concurrent.futures
import contextlib
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from pathlib import PurePosixPath as Key

from kerasx import _messages
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._storage import _commit, _format, _seam, _store
from kerasx.checkpoints._storage._remote import _contents, _layout, _scratch
from kerasx.checkpoints._storage._remote._bucket import Bucket, Stamp, Url
from kerasx.checkpoints._storage._remote._contents import Contents, is_listed, text_of
from kerasx.checkpoints._storage._remote._round import Change, Claim
from kerasx.checkpoints._storage._remote._uploader import Uploader
from kerasx.checkpoints._storage._seam import Limits, Storage

# A file holds this text until it is fetched, so it can be listed, linked and deleted as usual.
_STUB = b"This file is in the bucket."
# Old Keras files that wait for their upload are kept while they are this few or this small.
_BACKLOG_FILES, _BACKLOG_BYTES = 4, 1 << 30

# An `Identity` tells files apart, as they are replaced and never edited. Links share one.
Identity = tuple[int, int, int]


class ChangedError(CheckpointError):
    """The bucket has changed while it was being read."""


class Mirror(Storage):
    def __init__(self, bucket: Bucket, is_aside: bool) -> None:
        bucket.check_driver()
        scratch = _scratch.new_folder()
        self.bucket, self.folder, self._outbox = bucket, scratch / "files", scratch / "outbox"
        self.folder.mkdir()
        self._outbox.mkdir()
        self._contents = Contents()
        self._uploader = Uploader(bucket, self._contents)
        self._claims: list[Claim] = []
        self._claims_made, self._is_aside = 0, is_aside
        # This has each file's identity when it was last published, or taken from the bucket.
        self._seen: dict[Key, Identity] = {}
        self._lock = threading.RLock()

    @classmethod
    def of(cls, bucket: Bucket, is_aside: bool = False) -> "Mirror":
        """Returns the bucket's mirror. A second, `is_aside`, serves readers during writes."""
        for each in list(_seam.mirrors.values()):
            if isinstance(each, cls) and (each.bucket, each._is_aside) == (bucket, is_aside):
                return each
        mirror = cls(bucket, is_aside)
        _seam.mirrors[mirror.folder] = mirror
        _messages.urls[str(mirror.folder)] = str(bucket.url())
        return mirror

    def name_of(self, path: Path) -> Url:
        return self.bucket.url(text_of(self._key(path)))

    # Reading

    def for_reading(self, path: Path, store: Path) -> tuple[Path, bool]:
        claims, key = list(self._claims), self._key(path)
        if self._is_claimed(self._key(store)) or any(key == each.root for each in claims):
            return path, False
        return Mirror.of(self.bucket, is_aside=True).folder / key if claims else path, True

    def refresh(self, folder: Path, depth: float = 0) -> None:
        if self._is_claimed(top := self._key(folder)):
            return
        claims_made = self._claims_made
        self.wait()
        if not (listing := _contents.list_tree(self.bucket, top, depth)):
            self.bucket.check_exists()
        stamps = {key: stamp for key, stamp in listing.items() if stamp}
        with self._contents.lock, self._lock:
            if claims_made != self._claims_made:  # Another thread has begun to write.
                raise self._changed(top)
            self._show(stamps, lambda key: is_listed(key, top, depth))
        for key in listing.keys() - stamps:
            (self.folder / key).mkdir(parents=True, exist_ok=True)

    def _show(self, stamps: dict[Key, Stamp], is_covered: Callable[[Key], bool]) -> None:
        """Makes the files that a listing covers stand for its objects."""
        contents = self._contents
        cached = {
            file: key
            for file, key in contents.objects.items()
            if contents.stamps.get(key) == stamps.get(key) and self._is_unchanged(file)
        }
        for known in (contents.stamps, contents.objects, contents.pools, self._seen):
            for key in list(filter(is_covered, known)):
                del known[key]
        contents.stamps.update(stamps)
        bundles = {key: _layout.bundle_of(key) for key in stamps}
        states = [n for key, n in bundles.items() if n and key == n / _format.DOCUMENT]
        for key, bundle in bundles.items():
            is_plain = not (_layout.store_of(key) or _layout.is_local_only(key.name))
            if is_plain or (bundle and _layout.is_whole(bundle, stamps)):
                self._place(key, key, cached)
        origins = (key for key in stamps if key.name == _store.ORIGIN)
        self.fetch(*(self.folder / n for n in (*origins, *(s / _format.DOCUMENT for s in states))))
        for state in states:
            self._place_pieces(state, cached)
        for key in list(filter(is_covered, self._files([Key()]))):
            if key not in contents.objects:
                self._delete(self.folder / key)

    def _place_pieces(self, state: Key, cached: dict[Key, Key]) -> None:
        content = {}
        # The error is reported later, when the state is opened for use.
        with contextlib.suppress(CheckpointError):
            content = _format.State.open(self.folder / state).content
        self._contents.pools[state] = pool = content.get("pool", "")
        for file in (state / name for name in content.get("files", ()) if pool in _layout.POOLS):
            key = _layout.object_for(file, state, pool)
            if key != file and key in self._contents.stamps:
                self._place(file, key, cached)

    def _place(self, file: Key, key: Key, cached: dict[Key, Key]) -> None:
        self._contents.objects[file] = key
        if cached.get(file) != key:
            self._make_stub(self.folder / file)
        self._seen[file] = _identity(self.folder / file)

    def fetch(self, *paths: Path) -> None:
        files = (file for path in paths for file in (path, *path.rglob("*")))
        with concurrent.futures.ThreadPoolExecutor(_contents.THREADS) as pool:
            stubs = list(filter(_is_stub, files))
            for path, download in zip(stubs, pool.map(self._download, stubs), strict=True):
                with self._lock:
                    self._seen[self._key(path)] = _identity(download.replace(path))

    def _download(self, path: Path) -> Path:
        key = self._contents.objects[self._key(path)]
        try:
            with _commit.staging(path, self._outbox) as staged:
                self.bucket.download(text_of(key), staged)
                return staged
        except FileNotFoundError:
            raise self._changed(key.parent) from None

    # Writing

    def claim(self, folder: Path, root: Path, limits: Limits) -> Callable[[], None]:
        """Makes this process the one writer of `folder`, and returns what ends that.

        A bucket can't tell whether a process lives, so the last to claim a run gets it.
        """
        if self._is_claimed(key := self._key(folder)):
            return lambda: None
        # A process that is seen to be at work keeps its run.
        for each, stamp in _contents.list_tree(self.bucket, key, 0).items():
            if stamp and _layout.store_of(each) and each not in self._contents.stamps:
                raise self._changed(key)
        claim = Claim(key, self._key(root), limits, uuid.uuid4().hex.encode())
        self.bucket.write(text_of(claim.lock), claim.token)
        with self._lock:
            self._claims.append(claim)
            self._claims_made += 1
        return lambda: self._claims.remove(claim)

    def publish(self) -> None:
        with self._lock:
            if not (claims := list(self._claims)):
                return
            roots = [each.root for each in claims]
            now = self._files(roots)
            before = {k: v for k, v in self._seen.items() if any(map(k.is_relative_to, roots))}
            sent = {before[key]: key for key in before if not self._uploader.is_sending(key)}
            changes: dict[Key, Change] = dict.fromkeys(before.keys() - now)
            for key in changes:
                del self._seen[key]
            for key, identity in now.items():
                if identity != before.get(key):
                    # The file may just have been deleted.
                    with contextlib.suppress(FileNotFoundError):
                        changes[key] = self._source_of(key, sent.get(identity))
                        self._seen[key] = identity
            self._uploader.add(changes, claims)

    def _source_of(self, key: Key, twin: Key | None) -> Change:
        """Returns what to upload from: a link, which outlasts the file, or an equal object."""
        bundle = _layout.bundle_of(key)
        if twin and (bundle is None or _layout.is_kept(bundle)):
            return twin
        os.link(self.folder / key, link := self._outbox / uuid.uuid4().hex)
        return link

    def wait(self, stopped_at: Callable[[], float | None] = lambda: None) -> None:
        self.publish()
        self._uploader.wait(stopped_at)

    def report(self) -> None:
        self._uploader.report()

    def spare_disk(self, files: Sequence[Path]) -> list[Path]:
        lost, count, size = [], 0, 0
        with self._lock:
            for path in reversed(files):
                if not self._is_unchanged(key := self._key(path)) or _is_stub(path):
                    continue
                if not self._uploader.is_sending(key):
                    self._make_stub(path)
                    self._seen[key] = _identity(path)
                    continue
                count, size = count + 1, size + path.stat().st_size
                is_too_much = count > _BACKLOG_FILES and size > _BACKLOG_BYTES
                if is_too_much and self._uploader.withdraw(key):
                    del self._seen[key]
                    path.unlink()
                    lost.append(path)
        return lost

    # The local files

    def _files(self, roots: Iterable[Key]) -> dict[Key, Identity]:
        found = {}
        for path in (path for root in set(roots) for path in self._walk(self.folder / root)):
            with contextlib.suppress(FileNotFoundError):
                found[self._key(path)] = _identity(path)
        return found

    def _walk(self, top: Path) -> Iterator[Path]:
        for folder, inner, names in os.walk(top):
            for name in list(filter(_layout.is_set_aside, inner)):
                # A damaged state is deleted from the bucket. Any piece in its store may be the
                # cause, so all of them become suspects.
                store = self._key(Path(folder))
                stamps = list(self._contents.stamps)
                self._contents.suspects.update(n for n in stamps if _layout.store_of(n) == store)
                shutil.rmtree(Path(folder, name))
            inner[:] = [name for name in inner if not _layout.is_local_only(name)]
            yield from (Path(folder, name) for name in names if not _layout.is_local_only(name))

    def _make_stub(self, path: Path) -> None:
        (staged := self._outbox / uuid.uuid4().hex).write_bytes(_STUB)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)

    def _delete(self, path: Path) -> None:
        path.unlink()
        with contextlib.suppress(OSError):  # The loop ends at the first folder that isn't empty.
            for folder in path.relative_to(self.folder).parents[:-1]:
                (self.folder / folder).rmdir()

    def _is_unchanged(self, key: Key) -> bool:
        return (self.folder / key).is_file() and _identity(self.folder / key) == self._seen.get(key)

    def _is_claimed(self, key: Key) -> bool:
        return any(key.is_relative_to(each.folder) for each in self._claims)

    def _key(self, path: Path) -> Key:
        return Key(path.relative_to(self.folder).as_posix())

    def _changed(self, key: Key) -> ChangedError:
        return ChangedError(
            f"Another process is already saving checkpoints in {self.bucket.url(text_of(key))}. "
            "Wait for it to end, or use another folder."
        )


def _identity(path: Path) -> Identity:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _is_stub(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == len(_STUB) and path.read_bytes() == _STUB
