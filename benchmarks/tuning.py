"""kerasx's tuners beside keras-tuner's: the cost of a kill, and Hyperband's best score."""

import contextlib
import gc
import statistics
import tempfile
import warnings

import keras
import keras_tuner
import sklearn.datasets

import kerasx

LIBRARIES = {"kerasx": kerasx.tuning, "keras-tuner": keras_tuner}
SEEDS = range(1, 7)

x, y = sklearn.datasets.load_digits(return_X_y=True)
FIT = {"x": x[600:] / 16, "y": y[600:], "validation_data": (x[:600] / 16, y[:600])}
FIT |= {"batch_size": 128, "verbose": 0}


def build(hp: keras_tuner.HyperParameters) -> keras.Model:
    hidden = keras.layers.Dense(hp.Int("units", 16, 128, step=16), "relu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, "softmax")])
    rate = hp.Float("rate", 1e-4, 1e-1, sampling="log")
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return model


class Interrupt(keras.callbacks.Callback):
    """Counts the epochs that are begun, over all its copies, and interrupts one of them."""

    begun, at = 0, 0

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        Interrupt.begun += 1

    def on_test_begin(self, logs: object = None) -> None:
        if Interrupt.begun == Interrupt.at:
            raise KeyboardInterrupt


def epochs_lost(library: object, at: int) -> int:
    Interrupt.begun, Interrupt.at = 0, at
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            tuner = library.RandomSearch(build, "val_loss", 2, seed=1, directory=folder)
            with contextlib.suppress(KeyboardInterrupt):
                tuner.search(epochs=20, callbacks=[Interrupt()], **FIT)
    return Interrupt.begun - 2 * 20


def best_loss(library: object, seed: int) -> float:
    keras.utils.set_random_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        tuner = library.Hyperband(build, "val_loss", max_epochs=9, seed=seed, directory=folder)
        tuner.search(**FIT)
        return tuner.oracle.get_best_trials()[0].score


def main() -> None:
    warnings.filterwarnings("ignore", "Skipping variable loading")
    gc.freeze()  # keras-tuner collects twice for each model.
    for name, library in LIBRARIES.items():
        lost = [epochs_lost(library, at) for at in (23, 30, 39)]
        print(f"RESULT {name}: stopped in a trial's epoch 3, 10 and 19 of 20, it loses {lost}")
        losses = [best_loss(library, seed) for seed in SEEDS]
        listed = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"RESULT {name}: Hyperband's best val_loss {listed}; mean {statistics.mean(losses):.3f}"
        )


if __name__ == "__main__":
    main()
