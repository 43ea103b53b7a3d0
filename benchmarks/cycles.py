"""Frozen steps and `fit_cycles`, beside stock Keras. Pick a backend with KERAS_BACKEND."""

import functools
import resource

import keras
import numpy as np
from measure import epoch_time, in_turns, report, seconds, small_cnn

import kerasx


def frozen_steps() -> None:
    x, y = np.ones((32 * 20, 28, 28, 1), "float32"), np.zeros(32 * 20, "int32")
    ours, stock = small_cnn(), small_cnn()
    ours.fit(x, y, verbose=0)
    kerasx.freeze(ours, "conv")
    for layer in stock.layers[:2]:
        layer.trainable = False
    stock.compile("adam", stock.loss)
    models = {"freeze": ours, "compiled so": stock}
    results = in_turns({n: functools.partial(epoch_time, m, x, y) for n, m in models.items()}, 31)
    report("20 steps, frozen backbone", results, *models)


def cycles() -> None:
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x, y = np.ones((128, 64), "float32"), np.ones(128, "float32")
    fit_cycles = functools.partial(kerasx.fit_cycles, model, lambda _: (x.copy(), y), verbose=0)
    contenders = {
        "fit_cycles": lambda: seconds(lambda: fit_cycles(100)),
        "one fit": lambda: seconds(lambda: model.fit(x, y, epochs=100, verbose=0)),
    }
    report("100 cycles of 4 batches", in_turns(contenders, 5), *contenders)

    peaks = []

    def note_peak(epoch: int, logs: object) -> None:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)

    fit_cycles(1000, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note_peak)])
    memory = {"after 1,000 cycles": [peaks[-1]], "after 100": [peaks[99]]}
    report("peak memory", memory, *memory, "MB")


if __name__ == "__main__":
    cycles()
    frozen_steps()
