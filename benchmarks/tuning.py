"""kerasx's tuners beside keras-tuner's: the cost of a kill, and Hyperband's best score."""

import contextlib
import gc
import io
import tempfile
import warnings

import keras
import keras_tuner
import numpy as np
import sklearn.datasets

import kerasx

LIBRARIES = {"kerasx": kerasx.tuning, "keras-tuner": keras_tuner}
SEEDS = range(1, 25)

x, y = sklearn.datasets.load_digits(return_X_y=True)
FIT = {"x": x[600:] / 16, "y": y[600:], "validation_data": (x[:600] / 16, y[:600])}
FIT |= {"batch_size": 128, "validation_batch_size": 600, "verbose": 0}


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


class NewOptimizer(keras.callbacks.Callback):
    """Gives a promoted trial a new optimizer, as keras-tuner does, but leaves its last weights."""

    def on_train_begin(self, logs: object = None) -> None:
        self.has_begun = False

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        optimizer, is_promoted = self.model.optimizer, epoch and not self.has_begun
        self.has_begun = True
        for variable in optimizer.variables if is_promoted else ():
            if variable is not optimizer.learning_rate:
                variable.assign(keras.ops.zeros_like(variable))

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None: ...


def hyperband(
    library: object, seed: int, *callbacks: object, **options: bool
) -> tuple[float, float]:
    """The best loss, and the share of the promoted trials' parents that had passed their best."""
    keras.utils.set_random_seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        tuner = library.Hyperband(
            build, "val_loss", max_epochs=9, seed=seed, directory=folder, **options
        )
        tuner.search(callbacks=list(callbacks), **FIT)
    trials = tuner.oracle.trials
    promoted = (each.hyperparameters.values.get("tuner/trial_id") for each in trials.values())
    parents = [trials[each] for each in promoted if each]
    past = [each.best_step + 1 < each.hyperparameters["tuner/epochs"] for each in parents]
    return tuner.oracle.get_best_trials()[0].score, np.mean(past)


def main() -> None:
    warnings.filterwarnings("ignore", "Skipping variable loading")
    gc.freeze()  # keras-tuner collects twice for each model.
    for name, library in LIBRARIES.items():
        lost = [epochs_lost(library, at) for at in (23, 30, 39)]
        print(f"RESULT {name}: stopped in a trial's epoch 3, 10 and 19 of 20, it loses {lost}")
    stock = np.array([hyperband(keras_tuner, seed)[0] for seed in SEEDS])
    print(f"RESULT keras-tuner: Hyperband's best val_loss {stock.mean():.4f}", flush=True)
    for name, callbacks, carry_state in (
        ("kerasx", [], False),
        ("kerasx, carry_state", [], True),
        ("kerasx, carry_state but a new optimizer", [NewOptimizer()], True),
    ):
        found = [hyperband(kerasx.tuning, n, *callbacks, carry_state=carry_state) for n in SEEDS]
        losses, past = np.transpose(found)
        gaps = losses - stock
        print(
            f"RESULT {name}: {losses.mean():.4f}, which is {gaps.mean():+.4f} with a standard "
            f"error of {gaps.std(ddof=1) / len(gaps) ** 0.5:.4f}; lower for {np.sum(gaps < 0)} of "
            f"{len(gaps)} seeds; {past.mean():.0%} of the parents had passed their best",
            flush=True,
        )


if __name__ == "__main__":
    main()
