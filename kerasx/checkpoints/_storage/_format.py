"""The files of a state. `docs/format.md` describes them."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kerasx._fit._clock import Clock
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._storage import _array_files, _checksums, _codec, _commit, _pieces, _seam
from kerasx.checkpoints._storage._codec import Arrays

FORMAT = 3
SHARDED = "sharded"
DOCUMENT = "state.json"

_ARRAYS = "arrays.safetensors"
_ONLY_ARRAY = "values"


class DamagedError(CheckpointError):
    """A file is missing, or doesn't match its checksum."""


class _PiecedArray:
    def __init__(self, pieces: list[Path], rest: np.ndarray) -> None:
        self._pieces, self._rest = pieces, rest

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        starts = (np.fromfile(each, self._rest.dtype) for each in self._pieces)
        return np.concatenate([*starts, self._rest])


@dataclasses.dataclass(frozen=True)
class ShardedArray:
    """An array that is in Orbax's files."""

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
        return cls(path, read_document(path / DOCUMENT))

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
        _seam.fetch(self.path)
        if fault := _checksums.first_fault(self.checksums()):
            raise DamagedError(fault)

    def checksums(self) -> dict[Path, _checksums.Checksums]:
        return {self._file(name): each for name, each in self.content["files"].items()}

    def take_pieces_from_pool(self) -> None:
        """Links pooled pieces into the state's own folder, so that the state can be moved."""
        for name in self.content["files"]:
            if (pooled := self._file(name)) != self.path / name:
                (self.path / name).parent.mkdir(exist_ok=True)
                _commit.link(pooled, self.path / name)

    def read_arrays(self) -> Arrays:
        """Returns the arrays as memory maps of the files, so whoever keeps one must copy it."""
        _seam.fetch(self.path)
        arrays: dict[str, Any] = {
            key: ShardedArray(self.path / SHARDED, each["name"], tuple(each["shape"]))
            for key, each in self.content.get("sharded", {}).items()
        }
        alone = self.content.get("alone", {})
        for name in self.content["files"].keys() - set(alone.values()):
            if name.endswith(".safetensors"):
                arrays.update(_array_files.read(self._file(name)))
        for key, name in alone.items():
            arrays[key] = _array_files.read(self._file(name))[_ONLY_ARRAY]
        for key, names in self.content.get("pieces", {}).items():
            arrays[key] = _PiecedArray(list(map(self._file, names)), arrays[key])
        return arrays

    def _file(self, name: str) -> Path:
        """Returns a file's path. In a copy of a bucket's folder, pieces lie beside the state."""
        path, pool = self.path / name, self.content.get("pool")
        pooled = self.path.parent / pool / path.name if pool else path
        return pooled if not path.exists() and pooled.exists() else path


def write_state(
    path: Path,
    content: dict[str, Any],
    arrays: Arrays,
    pieces: _pieces.Pieces,
    shards: Path | None = None,
    digests: Mapping[str, str] | None = None,
) -> None:
    """Writes a state. `digests` has those of the arrays that are likely to stay unchanged."""
    with _commit.committing(path) as staged:
        staged.mkdir()
        arrays = dict(arrays)
        alone = _put_steady(arrays, digests or {}, pieces, staged)
        pieced = _put_growing(arrays, pieces, staged)
        _array_files.write(arrays, staged / _ARRAYS)
        if shards:
            _commit.link_tree(shards, staged / SHARDED)
        own = sorted(filter(Path.is_file, [staged / _ARRAYS, *(staged / SHARDED).rglob("*")]))
        files = {each.relative_to(staged).as_posix(): _checksums.of(each) for each in own}
        layout = {"alone": alone, "pieces": pieced, "files": {**files, **pieces.written}}
        write_document(staged / DOCUMENT, {**content, **layout})


def _put_steady(
    arrays: Arrays, digests: Mapping[str, str], pieces: _pieces.Pieces, staged: Path
) -> dict[str, str]:
    """Moves the arrays in `digests` to pieces. Returns the file of each that has its own."""

    def put(digest: str, contents: Arrays) -> str:
        return pieces.put(
            f"{digest}.safetensors", staged, functools.partial(_array_files.write, contents)
        )

    small = sorted(key for key in digests if arrays[key].nbytes < _pieces.WORTH_A_FILE)
    if sum(arrays[key].nbytes for key in small) >= _pieces.SMALLEST:
        joint = xxhash.xxh3_128_hexdigest(json.dumps([(n, digests[n]) for n in small]).encode())
        put(joint, {key: arrays.pop(key) for key in small})
    large = sorted(digests.keys() - small)
    return {key: put(digests[key], {_ONLY_ARRAY: arrays.pop(key)}) for key in large}


def _put_growing(arrays: Arrays, pieces: _pieces.Pieces, staged: Path) -> dict[str, list[str]]:
    """Moves the starts of growing arrays from `arrays` to pieces, and returns their files."""
    pieced = {}
    for key in [key for key in arrays if key.endswith(_codec.GROWS)]:
        if parts := list(_pieces.cut(arrays[key])):
            pieced[key] = [pieces.put(f"{_pieces.digest(n)}.bin", staged, n.tofile) for n in parts]
            arrays[key] = arrays[key][sum(map(len, parts)) :]
    return pieced


def write_document(path: Path, content: dict[str, Any]) -> None:
    path.write_text(document_text(content), encoding="utf-8")


def document_text(content: dict[str, Any]) -> str:
    body = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return f'{{"format":{FORMAT},"crc32":{_checksum(body, FORMAT)},"content":{body}}}\n'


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
    """Returns the checksum of a document's body.

    Since version 3 it covers the version, so that a flipped digit there is seen as damage.
    """
    return zlib.crc32(body.encode(), version if version >= 3 else 0)
