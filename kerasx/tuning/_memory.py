"""Keeps a long search from growing slow and large."""

import contextlib
import gc
import importlib
import itertools
import sys
from collections.abc import Iterator

# The small programs that all trials share are dropped too, so it is done for every tenth only.
_turns_to_drop = itertools.cycle([False] * 9 + [True])


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """keras-tuner collects garbage twice for each model, and would go through every module."""
    if gc.get_freeze_count() > len(gc.get_objects()):  # The script has seen to that itself.
        yield
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorflow")  # Keras will, to seed it, if it is installed.
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def drop_compiled_code() -> None:
    """Keras's `clear_session` leaves what the backend has compiled for a trial's model."""
    if (jax := sys.modules.get("jax")) and next(_turns_to_drop):
        jax.clear_caches()
