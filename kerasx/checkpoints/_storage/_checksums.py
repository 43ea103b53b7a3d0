"""Checksums of files. They go by block, so that threads can share the work."""

import concurrent.futures
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

# `Checksums` has a file's size, its block size, and the blocks' checksums under their kind.
Checksums = dict[str, Any]

_BLOCK = 32 << 20
_READ = 1 << 18  # This much stays in the processor's cache between the read and the sum.


def of(path: Path) -> Checksums:
    size = path.stat().st_size
    sums = [_of_block(path, "xxh3", start, _BLOCK) for start in range(0, size, _BLOCK)]
    return {"bytes": size, "block": _BLOCK, "xxh3": sums}


def first_fault(files: Mapping[Path, Checksums]) -> str | None:
    blocks = []
    for path, expected in files.items():
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != expected["bytes"]:
            return f"{path} has {size} bytes, not {expected['bytes']}"
        kind, block = "xxh3" if "xxh3" in expected else "crc32", expected["block"]
        blocks += [((path, kind, n * block, block), each) for n, each in enumerate(expected[kind])]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        sums = pool.map(lambda each: _of_block(*each[0]), blocks)
        wrong = [where[0] for (where, one), other in zip(blocks, sums, strict=True) if one != other]
    return f"{wrong[0]} doesn't match its checksum" if wrong else None


def _of_block(path: Path, kind: str, start: int, size: int) -> str | int:
    """Returns the checksum of one block: an XXH3, or a CRC-32 for formats 1 and 2."""
    buffer, xxh3, crc = memoryview(bytearray(_READ)), xxhash.xxh3_64(), 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[:size]):
            size -= count
            if kind == "crc32":
                crc = zlib.crc32(buffer[:count], crc)
            else:
                xxh3.update(buffer[:count])
    return crc if kind == "crc32" else xxh3.hexdigest()
