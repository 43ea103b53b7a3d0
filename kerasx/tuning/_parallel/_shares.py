"""Divides the machine's cores and GPUs among the workers."""

import os
import sys

import keras
import loky
import numpy as np

from kerasx._worker_process import Share

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
_GPUS = "CUDA_VISIBLE_DEVICES"


def leave_gpu_memory_free() -> None:
    """TensorFlow and JAX would take a whole GPU for the model that a new tuner builds."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def shares_for(count: int) -> list[Share]:
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    # In a container, there may be time for fewer cores than can be seen.
    threads = max(loky.cpu_count() // count, 1)
    common = {name: os.environ.get(name, str(threads)) for name in _THREAD_COUNTS}
    common["KERAS_BACKEND"] = keras.backend.backend()
    names = os.environ[_GPUS].split(",") if _GPUS in os.environ else None
    gpus = [names[index] if names else str(index) for index in range(gpu_count())]
    parts = np.array_split(cores if count <= len(cores) else [], count)
    return [
        Share(part.tolist(), common | ({_GPUS: gpus[index % len(gpus)]} if gpus else {}))
        for index, part in enumerate(parts)
    ]


def gpu_count() -> int:
    if keras.backend.backend() == "torch":
        import torch

        return torch.cuda.device_count()
    if keras.backend.backend() == "jax":
        import jax

        return sum(each.platform == "gpu" for each in jax.local_devices())
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))
