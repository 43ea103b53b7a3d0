"""Every kind of data that `fit` takes, resumed, against stock Keras never stopped."""

import functools
import random
import time

import keras
import numpy as np
import pandas
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.data.recorder import ROWS, recorder, rows_seen
from tests.drop_in.scripts import assert_drop_in, run
from tests.support import (
    BACKEND,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    linear,
    restart,
    same_on_every_backend,
)

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Your input ran out")

LABELS = Y.astype("float32")


def tf_rows():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, LABELS))


def augmented():
    import tensorflow as tf

    noise = keras.layers.RandomZoom(0.3)
    # Autotuning prefetches, so Keras's first look would draw more or fewer zooms by the timing.
    untuned = tf.data.Options()
    untuned.autotune.enabled = False

    def augment(x, y):
        images = noise(x[:, :, None, None])
        return images[:, :, 0, 0], y

    return tf_rows().shuffle(37).batch(8).map(augment).with_options(untuned)


def from_generator():
    import tensorflow as tf

    rng = np.random.default_rng(0)
    signature = tf.TensorSpec((None, 4)), tf.TensorSpec((None,))
    batches = functools.partial(generate, passes=1, rng=rng)
    return tf.data.Dataset.from_generator(batches, output_signature=signature)


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, noise=0.1, **arguments):
        super().__init__(**arguments)
        self.order, self.noise, self.rng = np.arange(len(X)), noise, np.random.default_rng(0)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[index * 8 : index * 8 + 8]
        noise = self.noise and self.noise * (random.random() + self.rng.random())
        return X[rows] + np.float32(noise), LABELS[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Unhurried(Reshuffling):
    """Keras trains on what its first look leaves over, which is fixed only if all is queued."""

    def __getitem__(self, index):
        time.sleep(0.1)
        return super().__getitem__(index)


def generate(passes=10**6, rng=np.random):
    for _ in range(passes):
        for rows in np.array_split(rng.permutation(len(X)), 5):
            yield X[rows], LABELS[rows]


class NoisyRows:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        import torch

        return torch.tensor(X[index]) + torch.rand(1) / 10, LABELS[index]


def loader(own_generator=False, **arguments):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(5) if own_generator else None
    return torch.utils.data.DataLoader(NoisyRows(), 8, True, generator=generator, **arguments)


def grain_rows():
    import grain

    return grain.MapDataset.source(list(zip(X, LABELS, strict=True))).shuffle(seed=1)


def shared_shuffle():
    rows = tf_rows().shuffle(37)
    return {"x": rows.take(30).batch(6), "validation_data": rows.skip(30).batch(4)}


ARRAYS = {"x": X, "y": Y, "batch_size": 8}
# Each has five batches in an epoch, unless it says otherwise.
CASES = {
    "arrays": lambda: {**ARRAYS, "class_weight": {0: 0.5, 1: 2.0}},
    "split": lambda: {**ARRAYS, "batch_size": 6, "validation_split": 0.2, "sample_weight": Y + 1.0},
    "arrays by batch": lambda: {**ARRAYS, "shuffle": "batch", "validation_data": VALIDATION},
    "arrays in steps": lambda: {**ARRAYS, "batch_size": 4, "steps_per_epoch": 5},
    "DataFrame": lambda: {**ARRAYS, "x": pandas.DataFrame(X), "y": pandas.Series(LABELS)},
    "tf.data": lambda: {
        "x": tf_rows().shuffle(16).batch(8).prefetch(2),
        "validation_data": tf_rows().shuffle(37).batch(8),
        "validation_steps": 2,
    },
    "tf.data in steps": lambda: {"x": tf_rows().shuffle(37).batch(8), "steps_per_epoch": 5},
    "tf.data repeated": lambda: {
        "x": tf_rows().shuffle(37).repeat().batch(5),
        "steps_per_epoch": 5,
    },
    "tf.data filtered": lambda: {"x": tf_rows().shuffle(37).filter(lambda x, y: y < 9).batch(8)},
    "tf.data cached": lambda: {"x": tf_rows().shuffle(9).cache().shuffle(37).batch(8)},
    "tf.data augmented": lambda: {"x": augmented()},
    "tf.data from a generator": lambda: {"x": from_generator()},
    "tf.data with one shuffle for both": shared_shuffle,
    "PyDataset": lambda: {"x": Reshuffling(), "validation_data": Reshuffling()},
    "PyDataset with workers": lambda: {"x": Unhurried(0, workers=2)},
    "generator": lambda: {"x": generate(), "steps_per_epoch": 5},
    "generators": lambda: {
        "x": generate(rng=np.random.default_rng(0)),
        "steps_per_epoch": 5,
        "validation_data": generate(rng=np.random.default_rng(1)),
        "validation_steps": 2,
    },
    "DataLoader": lambda: {"x": loader(), "validation_data": loader()},
    "DataLoader in steps": lambda: {"x": loader(own_generator=True), "steps_per_epoch": 5},
    "Grain": lambda: {"x": grain_rows().batch(8)},
    "Grain repeated": lambda: {"x": grain_rows().repeat().batch(5), "steps_per_epoch": 5},
}
# In stock Keras on TensorFlow, what a validation prefetches and drops depends on the timing.
RACY = {"generators"} if BACKEND == "tensorflow" else set()
USUAL = {"arrays", "split", "DataFrame", "tf.data", "PyDataset", "generator", "DataLoader", "Grain"}


def script_of(arguments, **compiling):
    def script(setup):
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
        )
        model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse", **compiling)
        save = setup.checkpoint("{epoch}.weights.h5", save_weights_only=True)
        callbacks = [save, setup.csv(), setup.interrupter]
        history = model.fit(**arguments(), epochs=4, callbacks=callbacks, verbose=0)
        return [each.tobytes() for each in model.get_weights()], history.epoch, history.history

    return script


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            kind, marks=[] if kind in USUAL else [pytest.mark.slow, pytest.mark.exhaustive]
        )
        for kind in CASES
        if kind not in RACY
    ],
)
def test_a_resumed_run_is_stock_keras_never_stopped(kind, capsys):
    """It goes on within the second epoch, after that epoch, and at the third's last batch."""
    assert_drop_in(script_of(CASES[kind]), 8, 4, 5)
    assert "Not restored" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("kind", ["arrays", "tf.data filtered", "PyDataset", "generator"])
def test_steps_per_execution(kind, capsys):
    assert_drop_in(script_of(CASES[kind], steps_per_execution=2), 5, 3)
    assert "Not restored" not in capsys.readouterr().out


@pytest.mark.slow
def test_dicts_of_inputs_and_outputs():
    def script(setup):
        inputs = {"a": keras.Input((3,)), "b": keras.Input((1,))}
        joined = keras.layers.Concatenate()(list(inputs.values()))
        model = keras.Model(inputs, {n: keras.layers.Dense(1, name=n)(joined) for n in "cd"})
        model.compile("adam", {"c": "mse", "d": "mae"})
        x, y = {"a": X[:, :3], "b": X[:, 3:]}, {"c": LABELS, "d": -LABELS}
        callbacks = [setup.interrupter, setup.checkpoint(monitor="loss", save_best_only=True)]
        return model.fit(x, y, 8, epochs=3, callbacks=callbacks, verbose=0).history

    assert_drop_in(script, 8)


def test_arrays_are_not_read_again_and_a_dataset_only_within_its_epoch():
    asked = []

    class Counted(Reshuffling):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    script = script_of(lambda: {"x": Counted()})
    with pytest.raises(Crash):
        run(script, "run", batch=19)
    asked.clear()
    run(script, "run")
    assert len(asked) <= 5 + 2, "the last epoch, and Keras's look at the data"


@pytest.mark.parametrize("crash", [6, 8, 11])
@same_on_every_backend
def test_data_that_gives_other_batches_is_named_with_the_remedy(crash, capsys):
    def script(seed):
        return script_of(lambda: {"x": generate(rng=np.random.default_rng(seed)), **steps})

    steps = {"steps_per_epoch": 5}
    with pytest.raises(Crash):
        run(script(0), "run", batch=crash)
    run(script(1), "run")
    line = capsys.readouterr().out
    assert "Not restored: the data's order (the generator gives other batches" in line
    assert "kerasx.data.Resumable" in line


@same_on_every_backend
def test_an_attribute_of_a_dataset_that_can_not_be_saved_is_named(capsys):
    class Sampler:
        draws = 0

    class WithSampler(Reshuffling):
        def __init__(self):
            super().__init__()
            self.sampler = Sampler()

        def on_epoch_end(self):
            self.sampler.draws += 1

    script = script_of(lambda: {"x": WithSampler()})
    with pytest.warns(KerasxWarning, match=r"can't hold WithSampler\.sampler") as caught:
        run(script, "run")
    assert len([each for each in caught if each.category is KerasxWarning]) == 1
    run(script, "run")
    assert "WithSampler.sampler (it can't be saved)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "batch_size", "change"),
    [(18, 3, "`batch_size` was 4 and is now 3"), (17, 4, "number of rows was 18 and is now 17")],
)
def test_another_batch_size_or_number_of_rows_starts_the_epoch_again(
    rows, batch_size, change, capsys
):
    def fit(model, x, batch_size, *crash):
        callbacks = [ModelCheckpoint("run", save_freq=1, resume="always"), *crash]
        model.fit(x, x, batch_size, epochs=1, callbacks=callbacks, verbose=0)

    with pytest.raises(Crash):
        fit(recorder(), ROWS, 4, At(batch=2))
    restart()
    fit(model := recorder(), ROWS[:rows], batch_size)
    assert sorted(rows_seen(model)[8:]) == list(range(rows))
    line = capsys.readouterr().out
    assert change in line and "so epoch 1 starts again" in line


@same_on_every_backend
def test_arrays_with_other_values_start_a_new_run(capsys):
    for epochs in (1, 2):
        restart()
        linear().fit(X * epochs, Y, epochs=epochs, callbacks=[ModelCheckpoint("run")], verbose=0)
    assert "new run, as the script has changed: the training rows" in capsys.readouterr().out


def test_the_progress_bar_goes_on_where_it_stopped(capsys):
    def fit(*crash):
        callbacks = [ModelCheckpoint("run", save_freq=1), *crash]
        linear().fit(X, Y, 8, epochs=2, callbacks=callbacks, verbose=1)

    with pytest.raises(Crash):
        fit(At(batch=8))
    assert checkpoints.latest("run").batch == 3
    capsys.readouterr()
    fit()
    printed = capsys.readouterr().out
    assert printed.index("Resuming") < printed.index("Epoch 2/2") < printed.index("4/5")
    assert "1/5" not in printed and "Epoch 1/2" not in printed
