"""All the calls to fsspec."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kerasx.checkpoints._checkpoint import CheckpointError

# A `Stamp` is whatever a driver says of an object that changes when the object does.
Stamp = tuple[Any, ...]

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# These protocols have no folders. Asked to make one, their drivers would make the bucket.
_OBJECT_STORES = {*_EXTRAS, "abfs", "abfss", "az"}


class BucketError(CheckpointError):
    """The bucket can't be reached, or refuses."""


class Url(str):
    """A checkpoint's URL. It carries its `storage_options`, but no copy or print of it does."""

    storage_options: Mapping[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclasses.dataclass
class Bucket:
    """Reads and writes the objects of one bucket.

    A missing object is a `FileNotFoundError`, and any other failure a `BucketError`.
    """

    protocol: str
    host: str
    options: dict[str, Any] = dataclasses.field(repr=False)

    def check_driver(self) -> None:
        import fsspec

        try:
            fsspec.get_filesystem_class(self.protocol)
        except ImportError as error:
            if extra := _EXTRAS.get(self.protocol):
                raise ImportError(
                    f'{self.protocol}:// needs the extra "{extra}": pip install "kerasx[{extra}]"'
                ) from error
            raise

    def url(self, key: str = "") -> Url:
        url = Url(f"{self.protocol}://{self.host}/{key}".rstrip("/"))
        url.storage_options = self.options
        return url

    def list(self, key: str) -> dict[str, Stamp | None]:
        """What is directly in a folder, by name. A folder has no stamp.

        fsspec's own ways to list a tree pass over errors, and take an outage for an empty folder.
        """
        try:
            with self._calling("list", key) as path:
                entries = self._files.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        found: dict[str, Stamp | None] = {}
        for entry in sorted(entries, key=lambda each: each["type"] == "directory"):
            # A folder's marker, or an object that has the folder's name, is listed too.
            name = entry["name"].removeprefix(path.rstrip("/"))
            if name.startswith("/") and (name := name.strip("/")) not in ("", ".", ".."):
                found[name] = None if entry["type"] == "directory" else _stamp(entry)
        return {name: stamp for name, stamp in found.items() if Path(name).name == name}

    def check_exists(self) -> None:
        """Raises if the bucket doesn't exist, since a missing bucket lists as empty.

        Other errors are ignored, because credentials for one folder may not be allowed to ask.
        """
        try:
            with contextlib.suppress(BucketError), self._calling("reach", "") as path:
                if self.protocol in _OBJECT_STORES:
                    self._files.info(path)
        except FileNotFoundError:
            raise BucketError(f"The bucket {self.url()} does not exist.") from None

    def read(self, key: str) -> bytes:
        with self._calling("read", key) as path:
            return self._files.cat_file(path)

    def download(self, key: str, file: Path) -> None:
        with self._calling("download", key) as path:
            self._files.get_file(path, str(file))

    def write(self, key: str, source: bytes | Path | str) -> Stamp:
        """Writes bytes, a local file, or a copy of the object with that key: whole, or not at all.

        A file that fsspec has opened would be committed even if its writing failed halfway.
        """
        with self._calling("write", key) as path:
            if self.protocol not in _OBJECT_STORES:
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            if isinstance(source, bytes):
                self._files.pipe_file(path, source)
            elif isinstance(source, Path):
                self._files.put_file(str(source), path)
            else:
                self._files.cp_file(self._path(source), path)
            return _stamp(self._files.info(path))

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._calling("delete", key) as path:
            self._files.rm_file(path)

    @property
    def _files(self) -> Any:
        return self._driver[0]

    @functools.cached_property
    def _driver(self) -> tuple[Any, str]:
        import fsspec

        options = {**self.options, "use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.url_to_fs(f"{self.url()}/", **options)

    def _path(self, key: str) -> str:
        return f"{self._driver[1].rstrip('/')}/{key}".rstrip("/")

    @contextlib.contextmanager
    def _calling(self, verb: str, key: str) -> Iterator[str]:
        try:
            yield self._path(key)
        except Exception as error:  # The drivers have no class of errors in common.
            if isinstance(error, FileNotFoundError) and "_driver" in vars(self):
                raise
            cause = f"{type(error).__name__}: {error}"
            for secret in _secrets_in(self.options):
                cause = cause.replace(secret, "***")
            raise BucketError(f"Could not {verb} {self.url(key)} ({cause}).") from None


def _stamp(entry: dict[str, Any]) -> Stamp:
    marks = (entry.get(name) for name in ("ETag", "etag", "generation", "mtime", "created"))
    return entry["size"], next(filter(None, marks), None)


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) > 4 and ("endpoint" not in name or "@" in value):
            yield value
