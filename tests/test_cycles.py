import keras
import numpy as np
import pytest

from kerasx import checkpoints, fit_cycles
from kerasx.callbacks import ModelCheckpoint
from kerasx.data import Batches
from kerasx.models import Supervised
from tests.data.recorder import recorder, rows_seen
from tests.support import (
    BACKEND,
    At,
    Crash,
    Scripted,
    X,
    Y,
    bits,
    linear,
    names_in,
    outcome,
    restart,
)

pytestmark = pytest.mark.filterwarnings("error:Your input ran out of data")


def rows(cycle):
    """3, 5 and 2 batches of 4, the last of each short."""
    return np.arange((10, 18, 7)[cycle], dtype="float32")[:, None] + 20 * cycle


def as_generator(cycle):
    return ((part, part) for part in np.split(rows(cycle), range(4, len(rows(cycle)), 4)))


def as_unsized_dataset(cycle):
    import tensorflow as tf

    pairs = tf.data.Dataset.from_tensor_slices((rows(cycle), rows(cycle)))
    return pairs.filter(lambda x, y: True).batch(4)


def as_arrays(cycle):
    return rows(cycle), rows(cycle)


def mixed(cycle):
    return (as_arrays, as_generator, as_unsized_dataset)[cycle](cycle)


def test_cycles_of_any_kind_and_length_are_read_whole(capsys):
    model = recorder()
    history = fit_cycles(model, mixed, 3, 2, batch_size=4, shuffle=False, verbose=2)
    expected = [rows(cycle).ravel().tolist() for cycle in (0, 0, 1, 1, 2, 2)]
    assert rows_seen(model) == [row for epoch in expected for row in epoch]
    assert (history.epoch, history.history["cycle"]) == (list(range(6)), [0, 0, 1, 1, 2, 2])
    starts = [
        " ".join(line.split(" - ")[0].split()) for line in capsys.readouterr().out.splitlines()
    ]
    assert starts[5:10] == ["Cycle 2/3", "Epoch 3/6", "5/5", "Epoch 4/6", "5/5"]


@pytest.mark.parametrize("make_data", [as_arrays, as_generator])
def test_steps_per_epoch_goes_on_through_a_cycles_data(make_data):
    model = recorder()
    fit_cycles(model, make_data, 2, 2, batch_size=4, shuffle=False, steps_per_epoch=2, verbose=0)
    assert rows_seen(model) == [*range(10), *range(4), *range(20, 36)]


def test_it_is_one_run():
    """It equals one `fit`, in which averages are applied once and patience doesn't start anew."""

    def run(fit):
        model, events = linear(0, keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)), []
        count = keras.callbacks.LambdaCallback(
            on_train_begin=events.append, on_train_end=events.append
        )
        stop = keras.callbacks.EarlyStopping("score", patience=4, mode="min")
        arguments = {"batch_size": 8, "shuffle": False, "class_weight": {0: 2.0}, "verbose": 0}
        history = fit(model, callbacks=[Scripted([1.0] * 10), stop, count], **arguments)
        return bits(model), history.epoch, history.history["loss"], len(events)

    cycled = run(lambda model, **others: fit_cycles(model, lambda cycle: (X, Y), 5, 2, **others))
    assert cycled == run(lambda model, **others: model.fit(X, Y, epochs=10, **others))
    assert (cycled[1], cycled[3]) == ([0, 1, 2, 3, 4], 2)


def test_nothing_is_traced_again():
    calls = []

    def loss(labels, predictions):
        calls.append(1)
        return keras.ops.square(labels - predictions)

    model = Supervised(linear())
    model.compile("sgd", [loss])
    forget = At(calls.clear, epoch=1)
    fit_cycles(model, lambda c: Batches(X + c, Y, batch_size=8), 4, callbacks=[forget], verbose=0)
    assert len(calls) == 15 * (BACKEND == "torch"), "PyTorch doesn't trace"


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    ("make_data", "steps_per_execution", "arguments", "crashes"),
    [
        (as_arrays, 1, {}, [{"batch": 8}, {"epoch": 4}]),
        (mixed, 2, {}, [{"batch": 8}]),
        (as_generator, 1, {"steps_per_epoch": 4}, [{"batch": 14}]),
    ],
)
def test_it_resumes_anywhere_without_drawing_finished_cycles(
    make_data, steps_per_execution, arguments, crashes
):
    def fit(filepath, seed, *crash):
        def draw(cycle):
            drawn.add(cycle)
            return make_data(cycle)

        drawn.clear()
        restart()
        model = recorder(steps_per_execution, seed)
        callbacks = [ModelCheckpoint(filepath, save_freq=1), *crash]
        fit_cycles(model, draw, 3, 2, batch_size=4, callbacks=callbacks, verbose=0, **arguments)
        return outcome(model)

    drawn = set()
    whole = fit("whole", 0)
    for seed, moment in enumerate(crashes):
        with pytest.raises(Crash):
            fit("run", seed, At(**moment))
    cycle = checkpoints.current_epoch("run") // 2
    assert fit("run", 9) == whole
    assert min(drawn) == cycle > 0


def test_files_by_cycle_and_more_cycles_later():
    for cycles in (3, 4):
        save = ModelCheckpoint("run/{cycle:02d}.keras", every_n_cycles=2)
        history = fit_cycles(linear(), lambda c: (X, Y), cycles, 2, callbacks=[save], verbose=0)
    assert names_in("run", "*.keras") == ["01.keras", "03.keras"]
    assert history.history["cycle"] == [0, 0, 1, 1, 2, 2, 3, 3]
    with pytest.raises(ValueError, match=r"needs `kerasx\.fit_cycles`"):
        linear().fit(X, Y, callbacks=[save], verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_data": (X, Y)}, "must be a function"),
        ({"make_data": lambda cycle: None}, "must return what `fit` takes"),
        ({"cycles": 0}, "cycles=0"),
        ({"epochs_per_cycle": 1.5}, "epochs_per_cycle=1.5"),
        ({"epochs": 3}, "doesn't take `epochs`"),
        ({"validation_split": 0.1}, "pass `validation_data`"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_cycles(linear(), **{"make_data": lambda cycle: (X, Y), "cycles": 2, **arguments})


def test_sizes_that_the_model_leaves_open_may_change_and_labels_are_never_truncated():
    layers = [
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, kernel_initializer="zeros"),
    ]
    model = keras.Sequential([keras.Input((None, 1)), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def losses(*labels):
        def make_data(cycle):
            return np.ones((4, 2 + cycle, 1)), np.full(4, labels[cycle])

        return fit_cycles(model, make_data, len(labels), verbose=0).history["loss"]

    assert losses(0.5, 2, 3) == [0.25, 4, 9]
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match=r"`make_data\(1\)` are"):
            losses(1, 0.5)
    else:
        assert losses(1, 0.5) == [1, 0.25]
