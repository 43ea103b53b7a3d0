"""The safetensors files of a state."""

import contextlib
import json
import mmap
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

# safetensors holds these. An array of any other kind of number is kept as its bytes.
DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("complex64"),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}


def write(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from error
    # safetensors makes its file private, whatever the umask. Some mounts have no permissions.
    with contextlib.suppress(OSError):
        path.chmod(mode)


def read(path: Path) -> dict[str, np.ndarray]:
    """Maps a file whose checksum holds. The library would make a copy of each array first."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        data = data[file.tell() :]
    return {
        key: data[slice(*each["data_offsets"])].view(DTYPES[each["dtype"]]).reshape(each["shape"])
        for key, each in header.items()
    }
