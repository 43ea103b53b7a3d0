"""The state of the process's global random generators."""

import random
from typing import Any

import keras
import numpy as np

from kerasx import _arrays
from kerasx import _keras_compat as compat


def capture() -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
    }
    if (seed := compat.global_seed_state()) is not None:
        state["keras"] = _arrays.view(seed).copy()
    if keras.backend.backend() == "tensorflow" and (generator := compat.tf_global_generator()):
        state["tensorflow"] = generator.state.numpy()
    if keras.backend.backend() == "torch":
        import torch

        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [each.numpy() for each in torch.cuda.get_rng_state_all()]
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    if "keras" in state and (seed := compat.global_seed_state(create=True)) is not None:
        seed.assign(state["keras"].astype(seed.dtype))  # First: making it draws from Python's.
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    if keras.backend.backend() == "tensorflow" and "tensorflow" in state:
        import tensorflow as tf

        if generator := compat.tf_global_generator():
            generator.reset(state["tensorflow"])
        else:
            tf.random.set_global_generator(
                tf.random.Generator.from_state(state["tensorflow"], "philox")
            )
    restore_torch(state)


def restore_torch(state: dict[str, Any]) -> None:
    if keras.backend.backend() == "torch" and "torch" in state:
        import torch

        torch.set_rng_state(torch.from_numpy(state["torch"]))
        for device, each in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(each), device)
