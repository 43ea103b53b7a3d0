"""Reads a log folder as TensorBoard does."""

import collections
import io
from pathlib import Path

import keras
import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

# Until Keras 3.16, PyTorch refuses `steps_per_execution`.
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
with_executions = pytest.mark.skipif(
    keras.backend.backend() == "torch" and KERAS < (3, 16), reason="needs `steps_per_execution`"
)


def curves(folder="logs/train"):
    """Each tag's `(step, value)` pairs, after the reader's own purging."""
    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    reader.Reload()
    return {
        tag: [(each.step, make_ndarray(each.tensor_proto).tolist()) for each in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def pixels(images):
    """The arrays in the value of an image summary."""
    _, _, *files = images
    return [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]


def steps(tag, folder="logs/train"):
    return [step for step, _ in curves(folder)[tag]]


def all_steps(folder="logs/train"):
    """Each tag's steps as they are in the files, for a reader that purges nothing."""
    found = collections.defaultdict(list)
    for path in sorted(Path(folder).glob("events.*")):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append(event.step)
    return dict(found)


def everything(log_dir):
    """All that two runs can have in common. A model's graph has automatic names in it."""
    both = {name: curves(f"{log_dir}/{name}") for name in ("train", "validation")}
    both["train"].pop("keras", None)
    return both, all_steps(f"{log_dir}/train"), all_steps(f"{log_dir}/validation")
