"""A step of Supervised, Combined and rates by layer, beside stock `fit`. Set KERAS_BACKEND."""

import functools

import keras
import numpy as np
from measure import epoch_time, in_turns, report, small_cnn

import kerasx


def by_hand(labels: object, predictions: object) -> object:
    entropy = keras.losses.categorical_crossentropy(labels, predictions)
    return entropy + 0.5 * keras.losses.mean_squared_error(labels, predictions)


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(32 * 20, 28, 28, 1)).astype("float32")
    y = keras.utils.to_categorical(rng.integers(0, 10, len(x)), 10).astype("float32")
    combined = kerasx.losses.Combined(["categorical_crossentropy", "mse"], [1.0, 0.5])
    setups = {
        "Supervised": (kerasx.models.Supervised(small_cnn()), "categorical_crossentropy"),
        "stock": (small_cnn(), "categorical_crossentropy"),
        "Combined": (small_cnn(), combined),
        "by hand": (small_cnn(), by_hand),
        **{
            f"weighting={weighting}": (
                kerasx.models.Supervised(small_cnn()),
                kerasx.losses.Combined(["categorical_crossentropy", "mse"], weighting=weighting),
            )
            for weighting in (None, "normalized", "dwa")
        },
        "a rate for each layer": (small_cnn(), "categorical_crossentropy"),
    }
    for model, loss in setups.values():
        model.compile("adam", loss)
    kerasx.decay_rates(setups["a rate for each layer"][0], keras.layers.Conv2D, 0.5)
    contenders = {n: functools.partial(epoch_time, m, x, y) for n, (m, _) in setups.items()}
    results = in_turns(contenders, 41)
    report("20 steps", results, "Supervised", "stock")
    report("20 steps", results, "Combined", "by hand")
    for weighting in ("normalized", "dwa"):
        report("20 steps", results, f"weighting={weighting}", "weighting=None")
    report("20 steps", results, "a rate for each layer", "stock")


if __name__ == "__main__":
    main()
