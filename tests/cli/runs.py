from pathlib import Path

import keras

from kerasx.callbacks import ModelCheckpoint
from tests.stores import stored
from tests.support import VALIDATION, X, Y, linear, restart

NOTE = "[bold]$x$ \x1b[31mé"


def fit(filepath="run/best.keras", *last, epochs=4, phases=1, saving=None, rate=0.05, **arguments):
    """An epoch has 3 steps. The script starts as in a new process."""
    restart()
    model = linear()
    for _ in range(phases):
        model.compile(keras.optimizers.SGD(rate, momentum=0.9), "mse")
        options = {"save_best_only": True, "metadata": {"note": NOTE}, **(saving or {})}
        log = keras.callbacks.CSVLogger(Path(filepath).parent.name + ".csv", append=True)
        listed = [ModelCheckpoint(stored(filepath), **options), log, *last]
        model.fit(X, Y, 16, epochs, 0, listed, validation_data=VALIDATION, **arguments)
    return model
