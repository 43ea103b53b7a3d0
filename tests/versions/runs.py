"""Scripts that one release of Keras starts and another goes on with.

`python -m tests.versions.runs BATCH` takes each of them up to that batch of this start.
"""

import contextlib
import functools
import sys
from pathlib import Path

import keras
import numpy as np

from tests.drop_in.scripts import result_of, run
from tests.support import Crash, batches, classifier, make_quick

_rng = np.random.default_rng(0)
X, Y = _rng.integers(-4, 5, (40, 4)).astype("float32"), _rng.integers(0, 3, 40)
VALIDATION = X[:8] + 1, Y[:8]
ARRAYS = {"x": X, "y": Y, "batch_size": 8}


def generate():
    rng = np.random.default_rng(0)
    while True:
        for rows in np.array_split(rng.permutation(len(X)), 5):
            yield X[rows], Y[rows]


def plain_model():
    """Releases round differently, so its numbers are all short enough to need no rounding."""
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), dense])
    model.compile(keras.optimizers.SGD(2**-7, momentum=1.0), "mae")
    return model


# Each has five batches in an epoch.
CASES = {
    "ordered": (plain_model, lambda: {**ARRAYS, "shuffle": False}),
    "shuffled": (plain_model, lambda: ARRAYS),
    "generator": (plain_model, lambda: {"x": generate(), "steps_per_epoch": 5}),
    "adam": (classifier, lambda: {"x": batches()}),
}


def script(name, setup):
    make_model, data = CASES[name]
    model = make_model()
    slower = keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10)
    callbacks = [slower, setup.checkpoint(save_best_only=True), setup.csv(), setup.interrupter]
    model.fit(**data(), epochs=4, validation_data=VALIDATION, callbacks=callbacks, verbose=0)
    return result_of(model)


SCRIPTS = {name: functools.partial(script, name) for name in CASES}


def run_all(folder, batch=None):
    """Adds what each script prints to its file. Returns the results of those that end."""
    results = {}
    for name, each in SCRIPTS.items():
        with (
            Path(folder, f"{name}.txt").open("a") as printed,
            contextlib.redirect_stdout(printed),
            contextlib.suppress(Crash),
        ):
            results[name] = run(each, Path(folder, name), batch=batch)
    return results


if __name__ == "__main__":
    make_quick()
    run_all(".", int(sys.argv[1]))
    print(keras.__version__)
