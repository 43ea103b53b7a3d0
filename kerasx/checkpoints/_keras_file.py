"""Writes the file that Keras's own callback would write."""

from pathlib import Path

import h5py
import keras

from kerasx.checkpoints._storage import _commit


def write(model: keras.Model, path: Path, weights_only: bool) -> None:
    (model.save_weights if weights_only else model.save)(str(path))
    if not weights_only and path.name.endswith(".weights.h5"):
        _add_weights(model, path)


def _add_weights(model: keras.Model, path: Path) -> None:
    """Under this name Keras writes a legacy model, which only `load_model` could read.

    The two layouts have no group in common, so one file can serve `load_weights` as well.
    """
    with _commit.staging(path) as weights:
        model.save_weights(str(weights))
        with h5py.File(weights) as source, h5py.File(path, "a") as target:
            for name in source.keys() - target.keys():
                source.copy(name, target)
        weights.unlink()
