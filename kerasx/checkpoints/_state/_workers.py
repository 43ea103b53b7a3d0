"""What differs between the processes of a run, and how they agree on where it starts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from kerasx._model import _processes
from kerasx.checkpoints._checkpoint import CheckpointError
from kerasx.checkpoints._state import _model_state
from kerasx.checkpoints._storage import _codec
from kerasx.checkpoints._storage._codec import Arrays

_OWN = ("generators", "data", "legs")


def from_chief(find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Calls `find` in the first process only, so that all go on from one step, or all raise."""
    if _processes.count() == 1:
        return find()
    try:
        message = _codec.encode(find(), "start") if _processes.is_chief() else {}
    except Exception as error:
        _processes.gather(json.dumps({"error": str(error)}).encode())
        raise
    fields = _codec.decode(json.loads(_processes.gather(json.dumps(message).encode())[0]))
    if "error" in fields:
        raise CheckpointError(f"The first process can't start: {fields['error']}")
    return fields


def check_shared(file: Path) -> None:
    """Raises unless all the processes see the file.

    A folder on each host's own disk would only fail at the restart, when the run is lost.
    """
    _processes.wait_for_all()
    if _processes.largest([not file.exists()]) == [1]:
        raise CheckpointError(
            f"All the processes must see one folder, but some lack {file.parent}."
        )


def gather_own(model: keras.Model, content: dict[str, Any], arrays: Arrays) -> None:
    """Adds each process's generators and data, and on PyTorch its statistics and metrics."""
    if _processes.count() == 1:
        return
    keys = [key for key in arrays if key.startswith(_OWN)]
    if keras.backend.backend() == "torch":
        keys += _model_state.untrained_keys(model)
    own = safetensors.numpy.save({key: np.array(arrays[key], order="C") for key in keys})
    parts = json.dumps({key: content[key] for key in _OWN}).encode()
    content["processes"] = list(map(json.loads, _processes.gather(parts)))
    each_ones = list(map(safetensors.numpy.load, _processes.gather(own)))
    for rank, theirs in enumerate(each_ones):
        arrays.update({f"workers/{rank}/{key}": values for key, values in theirs.items()})
    for key in filter(_model_state.is_metric_key, keys):
        # The processes' metrics are summed, as Keras does when it reads them.
        arrays[key] = np.array(sum(theirs[key] for theirs in each_ones))


def own_part(content: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Returns a state as this process saved it, or the chief's if the process count changed."""
    in_format_2 = [{"generators": each} for each in content.get("workers", ())]
    rank, workers = _processes.rank(), content.get("processes", in_format_2)
    if len(workers) == _processes.count():
        prefix = f"workers/{rank}/"
        own = {key.removeprefix(prefix): v for key, v in arrays.items() if key.startswith(prefix)}
        return {**content, **workers[rank]}, {**arrays, **own}
    # Metrics start at zero here, because the chief has their sums.
    if rank and keras.backend.backend() == "torch":
        metrics = filter(_model_state.is_metric_key, arrays)
        arrays = {**arrays, **{key: np.zeros(arrays[key].shape) for key in metrics}}
    return content, arrays
