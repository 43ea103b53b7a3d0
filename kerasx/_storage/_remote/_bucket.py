"""A bucket as one reader or one `fit` sees it: each folder is listed once."""

import concurrent.futures
import contextlib
import posixpath
import weakref
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from kerasx._storage import _commit, _lock
from kerasx._storage._disk import Limits, StoppedAt, Storage
from kerasx._storage._remote import _scratch
from kerasx._storage._remote._driver import DeniedError, Driver
from kerasx._storage._remote._path import BucketPath
from kerasx._storage._remote._uploader import BucketClaim, Upload, Uploader

_THREADS = 8


class Bucket(Storage):
    """What is put or deleted shows in its paths at once, and reaches the bucket later."""

    all: ClassVar[weakref.WeakSet["Bucket"]] = weakref.WeakSet()

    def __init__(self, driver: Driver) -> None:
        self.driver, self.uploader = driver, Uploader(driver)
        self._names: dict[str, set[str]] = {}
        self.all.add(self)

    def names_in(self, folder: str) -> set[str]:
        """The names in a folder. Those of folders end in a slash."""
        if folder not in self._names:
            self._names[folder] = set() if self._is_listed(folder) is False else self._list(folder)
        return self._names[folder]

    def list_all(self, folders: Sequence[str]) -> None:
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self.names_in, set(folders) - set(self._names)))

    def has_folder(self, folder: str) -> bool:
        return bool(self._is_listed(folder) or self.names_in(folder))

    def _is_listed(self, folder: str) -> bool | None:
        """Whether a folder is there, as far as the listing of one above it tells."""
        parent, name = posixpath.split(folder)
        if folder and parent in self._names:
            return f"{name}/" in self._names[parent]
        return False if folder and self._is_listed(parent) is False else None

    def _list(self, folder: str) -> set[str]:
        stamps = self.driver.list(folder)
        self.uploader.stamps.update({posixpath.join(folder, n): stamps[n] for n in stamps})
        _scratch.keep_only(self.driver.url(folder), stamps)
        # What has been put below the folder may not be in the bucket yet.
        start = f"{folder}/".lstrip("/")
        filled = [n for n in list(self._names) if self._names[n]] if self.uploader.claims else []
        ways = (n.removeprefix(start) for n in filled if n != folder and n.startswith(start))
        return {*stamps, *(f"{way.partition('/')[0]}/" for way in ways)}

    def has_file(self, key: str) -> bool:
        try:
            return posixpath.basename(key) in self.names_in(posixpath.dirname(key))
        except DeniedError:
            # Keys for one folder may not list the folder above it.
            if any(posixpath.dirname(n) == posixpath.dirname(key) for n in list(self._names)):
                return False
            raise

    def fetch(self, paths: Sequence[BucketPath]) -> list[Path]:
        if missing := [each for each in paths if not each.is_file()]:
            raise FileNotFoundError(f"{missing[0]} is missing")
        if any(self.uploader.is_sending(each.key) for each in paths):
            self.wait()
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(self._fetch, paths))

    def _fetch(self, path: BucketPath) -> Path:
        if copy := _scratch.copy_of(path.url, stamp := self.uploader.stamps.get(path.key)):
            return copy
        with self.staging(path) as staged:
            try:
                self.driver.download(path.key, staged)
            except FileNotFoundError:
                staged.parent.stat()  # It may be the temporary folder that is gone.
                raise _lock.in_use(path.parent) from None
            return _scratch.keep_copy(path.url, stamp, staged)

    def claim(self, folder: BucketPath, limits: Limits) -> BucketClaim:
        """A bucket can't tell whether a process lives, so the last to claim a folder gets it."""
        claim = BucketClaim(folder, limits, lambda: self._release(claim))
        if not any(folder.is_relative_to(each.folder) for each in self.uploader.claims):
            # But a process that is seen to be at work keeps it.
            if folder.key in self._names and self._list(folder.key) - self._names[folder.key]:
                self._release(claim)
                raise _lock.in_use(folder)
            self._add(folder / _lock.LOCK)
            self.uploader.claim(claim)
        return claim

    def _release(self, claim: BucketClaim) -> None:
        self.uploader.claims = [each for each in self.uploader.claims if each is not claim]
        if not self.uploader.claims:
            self.uploader, self._names = Uploader(self.driver), {}

    def staging(self, target: Any, near: Any = None) -> contextlib.AbstractContextManager[Path]:
        return _commit.staging(Path(target.name), _scratch.folder("staged"))

    def put(self, staged: Path, target: BucketPath, can_wait: bool = False) -> None:
        self._add(target)
        size = staged.stat().st_size * can_wait
        self.uploader.change(target.key, Upload(staged, {target.key: staged}, size))

    def put_folder(self, staged: Path, target: BucketPath, names: Sequence[str]) -> None:
        for name in names:
            self._add(target / name)
        files = {(target / name).key: staged / name for name in names}
        self.uploader.change((target / names[-1]).key, Upload(staged, files))

    def _add(self, path: BucketPath) -> None:
        self.names_in(path.parent.key).add(path.name)
        while (path := path.parent).key and self._is_listed(path.key) is False:
            self.names_in(path.parent.key).add(f"{path.name}/")

    def delete(self, paths: Iterable[BucketPath], below: Any) -> None:
        for path in [each for each in paths if each.is_file()]:
            self.uploader.change(path.key, None)
            self._names[path.parent.key].remove(path.name)
            while (path := path.parent).key and self._names.get(path.key) == set():
                self._names.get(path.parent.key, set()).discard(f"{path.name}/")

    def delete_folder(self, folder: BucketPath, files: Sequence[BucketPath]) -> None:
        self.delete(files, folder)

    def forget(self, folder: BucketPath) -> None:
        self.wait()
        for known in (self._names, self.uploader.stamps):
            for key in [each for each in known if f"{each}/".startswith(f"{folder.key}/")]:
                del known[key]

    def postpone(self, folder: BucketPath, paths: Collection[BucketPath]) -> None:
        self.uploader.postponed[folder.key] = {each.key for each in paths}

    def start_sending(self) -> None:
        self.uploader.start()

    def wait(self, stopped_at: StoppedAt = lambda: None, for_all: bool = True) -> None:
        self.uploader.wait(stopped_at, for_all)

    def report(self) -> None:
        self.uploader.report()
