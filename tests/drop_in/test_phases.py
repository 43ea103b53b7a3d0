"""Scripts that call `fit` several times on one `filepath`, against stock Keras never stopped."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import checkpoints
from kerasx.callbacks import ModelCheckpoint, TensorBoard
from tests.drop_in.scripts import assert_drop_in, files_in, result_of, run
from tests.drop_in.test_data import Reshuffling, generate, tf_rows
from tests.events import everything
from tests.stores import stored
from tests.support import VALIDATION, At, Crash, X, Y, bits, linear

pytestmark = [
    pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Skipping variable"),
    pytest.mark.usefixtures("place"),
]

DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8},
    "tf.data": lambda: {"x": tf_rows().shuffle(37).batch(8)},
    "PyDataset": lambda: {"x": Reshuffling()},
    "generator": lambda: {"x": generate(rng=np.random.default_rng(0)), "steps_per_epoch": 5},
}


def transfer_learning(kind, counts_on, is_one_callback):
    def script(setup):
        base = keras.Sequential([keras.layers.Dense(4), keras.layers.BatchNormalization()])
        base.trainable = False
        head = [keras.layers.Dropout(0.2), keras.layers.Dense(1)]
        model, data = keras.Sequential([keras.Input((4,)), base, *head]), DATA[kind]()
        save, log = setup.checkpoint(save_best_only=True), setup.csv(append=counts_on)
        slow = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10)
        results = []

        def fit(rate, **arguments):
            model.compile(keras.optimizers.Adam(rate), "mse")
            callbacks = [save, slow, log, setup.interrupter]
            model.fit(
                **data, **arguments, validation_data=VALIDATION, callbacks=callbacks, verbose=0
            )
            results.append((result_of(model), files_in(setup.local()), save.best))

        fit(0.05, epochs=2)
        base.trainable = True
        save = save if is_one_callback else setup.checkpoint(save_best_only=True)
        fit(0.01, **{"epochs": 5, "initial_epoch": 2} if counts_on else {"epochs": 3})
        return results

    return script


@pytest.mark.parametrize(
    ("kind", "counts_on", "is_one_callback"),
    [
        ("arrays", True, True),
        ("tf.data", False, False),
        pytest.param("PyDataset", True, False, marks=pytest.mark.slow),
        pytest.param("arrays", False, True, marks=[pytest.mark.slow, pytest.mark.lengthy]),
    ],
)
def test_the_head_and_then_everything(kind, counts_on, is_one_callback):
    """It is stopped in the first phase, before the second's first save, and within the second."""
    script = transfer_learning(kind, counts_on, is_one_callback)
    expected = assert_drop_in(script, 8, 4, 8)
    assert run(script, "ours") == (expected, [])


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="it drops what it prefetched")
def test_a_generator_goes_on_from_phase_to_phase():
    assert_drop_in(transfer_learning("generator", True, True), 11, 8)


def folds(setup, which=range(3)):
    results = []
    for fold in which:
        is_held_out = np.arange(len(X)) % 3 == fold
        model = linear(fold)
        stop = keras.callbacks.EarlyStopping(patience=1, min_delta=10)
        save = setup.checkpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
        model.fit(
            X[~is_held_out],
            Y[~is_held_out],
            batch_size=8,
            epochs=9,
            validation_data=(X[is_held_out], Y[is_held_out]),
            callbacks=[save, stop, setup.interrupter],
            verbose=0,
        )
        model.load_weights(setup.local() / "best.weights.h5")
        results.append(result_of(model))
    return results


def test_folds_on_one_file():
    expected = assert_drop_in(folds, 9, 8)
    assert run(folds, "ours") == (expected, [])
    [last], _ = run(lambda setup: folds(setup, [2]), "ours")[0]
    assert last == expected[0][2], "a script may leave out the folds that it has scored"


@pytest.mark.lengthy
def test_new_models_on_the_same_data_are_each_trained():
    def ensemble(setup):
        results, save = [], setup.checkpoint("{epoch}.keras")
        for seed, epochs in [(0, 2), (1, 2), (2, 1)]:
            callbacks = [save, setup.interrupter]
            (model := linear(seed)).fit(X, Y, 8, epochs=epochs, callbacks=callbacks, verbose=0)
            results.append((result_of(model), files_in(setup.local())))
        return results

    assert_drop_in(ensemble, 14, 9)


@pytest.mark.lengthy
def test_a_sweep_whose_models_differ_only_in_settings_and_of_which_one_fails():
    def sweep(setup):
        results = []
        for rate, epochs, failing in [(0.1, 1, []), (0.2, 3, [At(epoch=2)]), (0.3, 4, [])]:
            layers = [keras.Input((4,)), keras.layers.Dropout(rate, seed=0), keras.layers.Dense(1)]
            (model := keras.Sequential(layers)).compile("sgd", "mse")
            with contextlib.suppress(Crash):
                model.fit(X, Y, epochs=epochs, callbacks=[setup.checkpoint(), *failing], verbose=0)
                results.append(result_of(model))
        return results

    assert run(sweep, "ours")[0] == run(sweep, "stock", keras.callbacks.ModelCheckpoint)[0]


@pytest.mark.lengthy
def test_a_fit_that_the_run_is_past_returns_its_own_history():
    def script(setup):
        model, done = linear(), 0
        for _ in range(2):
            callbacks = [setup.checkpoint(), setup.interrupter]
            history = model.fit(X, Y, 8, done + 2, 0, callbacks, initial_epoch=done)
            done = history.epoch[-1] + 1
        return bits(model), done

    assert_drop_in(script, 18)


@pytest.mark.exhaustive
def test_a_restarted_script_sees_the_run_as_each_phase_left_it(place):
    def script(setup):
        seen, where = [], stored(setup.folder)
        for seed in range(3):
            callbacks = [ModelCheckpoint(where, "loss"), setup.interrupter]
            (model := linear(seed)).fit(X, Y, 8, epochs=2, callbacks=callbacks, verbose=0)
            best = checkpoints.restore(model, checkpoints.best(where))
            seen.append((Path(best.path).name, checkpoints.latest(where).logs, bits(model)))
        return seen

    with pytest.raises(Crash):
        run(script, "parts", batch=28)
    assert run(script, "parts")[0] == run(script, "whole")[0]
    assert "phase-02-epoch-0002-step-00000010/state.json" in place.names("parts")


def test_later_fits_of_one_model_get_the_data_as_in_keras():
    def script(setup):
        model, data = linear(), tf_rows().shuffle(37).batch(8)
        for first, epochs in [(0, 1), (1, 2), (1, 4)]:
            callbacks = [setup.checkpoint(), setup.interrupter]
            model.fit(data, initial_epoch=first, epochs=epochs, callbacks=callbacks, verbose=0)
            model.optimizer.learning_rate = model.optimizer.learning_rate / 2
        return bits(model)

    assert_drop_in(script, 8, 11)


@pytest.mark.lengthy
def test_more_epochs_for_a_phase_that_is_over_train_it_on_and_the_later_ones_again():
    def script(epochs):
        def fits(setup):
            model = linear()
            for each in (epochs, 2):
                model.compile("adam", "mse")
                callbacks = [setup.checkpoint("{epoch}.keras"), setup.csv(append=True)]
                model.fit(X, Y, epochs=each, callbacks=[*callbacks, setup.interrupter], verbose=0)
            return result_of(model)

        return fits

    run(script(2), "run")
    found, batches = run(script(3), "run")
    assert found == run(script(3), "stock", keras.callbacks.ModelCheckpoint)[0]
    assert len(batches) == 2 + 4
    assert run(script(2), "run") == (
        run(script(2), "first", keras.callbacks.ModelCheckpoint)[0],
        [],
    )


@pytest.mark.lengthy
def test_a_cell_that_was_interrupted_in_its_second_phase_is_run_again():
    script = transfer_learning("arrays", True, False)
    expected, _ = run(script, "stock", keras.callbacks.ModelCheckpoint)
    with pytest.raises(Crash):
        run(script, "ours", batch=18)
    (results, _), batches = run(script, "ours", is_new_process=False)
    assert [each[0] for each in results] == [each[0] for each in expected[0]]
    assert len(batches) == 25, "as in Keras, both of its fits are trained again"


@pytest.mark.lengthy
def test_tensorboard_counts_on_through_the_phases():
    def script(setup):
        model = linear()
        callbacks = [
            setup.checkpoint(),
            TensorBoard(setup.folder, update_freq=1, write_graph=False),
        ]
        for _ in range(2):
            model.compile("sgd", "mse")
            listed = [*callbacks, setup.interrupter]
            model.fit(X, Y, 8, 2, 0, listed, validation_data=VALIDATION)
        return everything(setup.folder)[0]

    for batch in (11, 8):
        with pytest.raises(Crash):
            run(script, "parts", batch=batch)
    assert run(script, "parts")[0] == run(script, "whole")[0]


@pytest.mark.lengthy
def test_a_log_that_was_resumed_has_its_header_in_the_next_phase():
    assert_drop_in(transfer_learning("arrays", False, False), 8)
