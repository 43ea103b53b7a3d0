"""The files of a state. `docs/format.md` describes them."""

import concurrent.futures
import dataclasses
import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from kerasx._clock import Clock
from kerasx.checkpoints import _codec, _commit, _sharded
from kerasx.checkpoints._checkpoint import Checkpoint, CheckpointError
from kerasx.checkpoints._codec import Arrays

FORMAT = 2
# A state without these is written in version 1, which earlier releases can read.
_SINCE_VERSION_2 = {"workers", "sharded"}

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

    def describe(self) -> Checkpoint:
        clock, logs = self.clock, _codec.decode(self.content["logs"])
        metadata = _codec.decode(self.content["series"]["."]["metadata"])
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
        arrays = _sharded.stored_in(self.path, self.content.get("sharded", {}))
        for name in filter(lambda name: name.endswith(".safetensors"), self.content["files"]):
            file = safetensors.safe_open(self.path / name, framework="np")
            arrays.update({key: _StoredArray(file, key) for key in file.offset_keys()})
        return arrays

    def amend(self, **changes: Any) -> None:
        with _commit.committing(self.path / _DOCUMENT, self.path.parent) as staged:
            write_document(staged, {**self.content, **changes})


def write_state(
    path: Path, content: dict[str, Any], arrays: Arrays, shards: Path | None = None
) -> None:
    with _commit.committing(path) as staged:
        staged.mkdir()
        try:
            safetensors.numpy.save_file(arrays, staged / _ARRAYS)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write the checkpoint {path}: {error}") from error
        if shards:
            shutil.copytree(shards, staged / _sharded.FOLDER, copy_function=_link)
        written = sorted(filter(Path.is_file, staged.rglob("*")))
        files = {each.relative_to(staged).as_posix(): _checksums(each, _BLOCK) for each in written}
        write_document(staged / _DOCUMENT, {**content, "files": files})
        # safetensors makes its file private, whatever the umask.
        (staged / _ARRAYS).chmod((staged / _DOCUMENT).stat().st_mode)


def write_document(path: Path, content: dict[str, Any]) -> None:
    body = _canonical(content)
    version = FORMAT if content.keys() & _SINCE_VERSION_2 else 1
    text = f'{{"format":{version},"crc32":{zlib.crc32(body.encode())},"content":{body}}}\n'
    path.write_text(text, encoding="utf-8")


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        # The version comes first: a later one may be checked in another way.
        is_newer = version > FORMAT
        is_sound = is_newer or (version >= 1 and _has_its_checksum(document))
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is missing") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is not the JSON that was written") from error
    if is_newer:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this kerasx can read "
            f"(up to {FORMAT}). Upgrade kerasx; if no newer one wrote it, it is damaged."
        )
    if not is_sound:
        raise DamagedError(f"{path} doesn't match its checksum")
    return document["content"]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(source, target)


def _has_its_checksum(document: dict[str, Any]) -> bool:
    return zlib.crc32(_canonical(document["content"]).encode()) == document["crc32"]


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
