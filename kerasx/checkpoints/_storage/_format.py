"""The files of a state. `docs/format.md` describes them."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from kerasx._fit._clock import Clock
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._storage import _codec, _commit, _pieces
from kerasx.checkpoints._storage._codec import Arrays

FORMAT = 3
SHARDED = "sharded"

_DOCUMENT = "state.json"
_ARRAYS = "arrays.safetensors"
# Checksums go by block, so that threads can share the work.
_BLOCK = 32 << 20
_READ = 1 << 20


class DamagedError(CheckpointError):
    """A file is missing, or doesn't match its checksum."""


class _StoredArray:
    def __init__(self, file: Any, key: str) -> None:
        self._file, self._key = file, key
        self.shape = tuple(file.get_slice(key).get_shape())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._file.get_tensor(self._key)


class _PiecedArray:
    def __init__(self, pieces: list[Path], rest: _StoredArray) -> None:
        self._pieces, self._rest = pieces, rest

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rest = np.asarray(self._rest)
        return np.concatenate([*(np.fromfile(each, rest.dtype) for each in self._pieces), rest])


@dataclasses.dataclass(frozen=True)
class ShardedArray:
    """One that is in Orbax's files."""

    folder: Path
    name: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class State:
    """A committed state, with its JSON read and checked."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "State":
        return cls(path, read_document(path / _DOCUMENT))

    @property
    def clock(self) -> Clock:
        return Clock(**self.content["clock"])

    @property
    def phase(self) -> int:
        return self.content.get("phase", 0)

    def records(self, with_files: bool = False) -> dict[str, dict[str, Any]]:
        """What each store of the `fit` remembers, by its relative path. This one's is "."."""
        records = self.content["series"]
        if not with_files:
            return {path: _codec.decode({**each, "files": []}) for path, each in records.items()}
        if all(isinstance(each["files"], list) for each in records.values()):
            return _codec.decode(records)
        self.verify()  # A long list of files is among the arrays.
        return _codec.decode(records, self.read_arrays())

    def describe(self) -> Checkpoint:
        clock, logs = self.clock, _codec.decode(self.content["logs"])
        metadata = self.records()["."]["metadata"]
        return Checkpoint(clock.epoch, clock.step, logs, self.path, clock.batch, metadata)

    def verify(self) -> None:
        for name, expected in self.content["files"].items():
            path = self.path / name
            if not path.is_file():
                raise DamagedError(f"{path} is missing")
            if path.stat().st_size != expected["bytes"]:
                raise DamagedError(
                    f"{path} has {path.stat().st_size} bytes, not {expected['bytes']}"
                )
            if _checksums(path, expected["block"], in_parallel=True) != expected:
                raise DamagedError(f"{path} doesn't match its checksum")

    def read_arrays(self) -> Arrays:
        """Each has its shape at once, and is read by `np.asarray`, so that few are in memory."""
        arrays: dict[str, Any] = {
            key: ShardedArray(self.path / SHARDED, each["name"], tuple(each["shape"]))
            for key, each in self.content.get("sharded", {}).items()
        }
        for name in filter(lambda name: name.endswith(".safetensors"), self.content["files"]):
            file = safetensors.safe_open(self.path / name, framework="np")
            arrays.update({key: _StoredArray(file, key) for key in file.offset_keys()})
        for key, names in self.content.get("pieces", {}).items():
            arrays[key] = _PiecedArray([self.path / name for name in names], arrays[key])
        return arrays


def write_state(
    path: Path,
    content: dict[str, Any],
    arrays: Arrays,
    pieces: _pieces.Pieces,
    shards: Path | None = None,
) -> None:
    with _commit.committing(path) as staged:
        staged.mkdir()
        arrays, pieced = dict(arrays), {}
        for key in [key for key in arrays if key.endswith(_codec.GROWS)]:
            if parts := list(_pieces.cut(arrays[key])):
                pieced[key] = [pieces.put(part, staged) for part in parts]
                arrays[key] = arrays[key][sum(map(len, parts)) :]
        try:
            safetensors.numpy.save_file(arrays, staged / _ARRAYS)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write the checkpoint {path}: {error}") from error
        if shards:
            _commit.link_tree(shards, staged / SHARDED)
        written = sorted(filter(Path.is_file, staged.rglob("*")))
        files = {each.relative_to(staged).as_posix(): _checksums(each, _BLOCK) for each in written}
        write_document(staged / _DOCUMENT, {**content, "pieces": pieced, "files": files})
        # safetensors makes its file private, whatever the umask. Some mounts have no permissions.
        with contextlib.suppress(OSError):
            (staged / _ARRAYS).chmod((staged / _DOCUMENT).stat().st_mode)
    pieces.note_committed(path)


def write_document(path: Path, content: dict[str, Any]) -> None:
    body = _canonical(content)
    text = f'{{"format":{FORMAT},"crc32":{_checksum(body, FORMAT)},"content":{body}}}\n'
    path.write_text(text, encoding="utf-8")


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version, fitting = document["format"], _versions_that_fit(document)
        is_newer = version > FORMAT
    except (FileNotFoundError, IsADirectoryError) as error:
        raise DamagedError(f"{path} is missing") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is not the JSON that was written") from error
    if is_newer and version < 10 and fitting:
        raise DamagedError(
            f"{path} claims a format that is newer than this kerasx, but has the checksum of "
            f"version {fitting[-1]}, so that digit has been altered"
        )
    if is_newer:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this kerasx can read "
            f"(up to {FORMAT}). Upgrade kerasx."
        )
    if version not in fitting:
        raise DamagedError(f"{path} doesn't match its checksum")
    return document["content"]


def _versions_that_fit(document: dict[str, Any]) -> list[int]:
    """The known versions under which the checksum holds. A later one may have another layout."""
    body = json.dumps(document.get("content"), separators=(",", ":"))
    return [n for n in range(1, FORMAT + 1) if _checksum(body, n) == document.get("crc32")]


def _checksum(body: str, version: int) -> int:
    """Since version 3 it covers the version, so that a flipped digit there is seen as damage."""
    return zlib.crc32(body.encode(), version if version >= 3 else 0)


def _canonical(content: dict[str, Any]) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _checksums(path: Path, block: int, in_parallel: bool = False) -> dict[str, Any]:
    size = path.stat().st_size

    def checksum(start: int) -> int:
        crc = 0
        with path.open("rb") as file:
            file.seek(start)
            for offset in range(0, min(block, size - start), _READ):
                crc = zlib.crc32(file.read(min(_READ, block - offset)), crc)
        return crc

    starts = range(0, size, block)
    if in_parallel:
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            crcs = list(pool.map(checksum, starts))
    else:
        crcs = list(map(checksum, starts))
    return {"bytes": size, "block": block, "crc32": crcs}
