import shutil

import keras
import numpy as np
import pytest
from keras import ops

from kerasx.losses import Combined
from tests.support import At, Crash, X, Y, bits, linear, outcome, train

RAMP = keras.optimizers.schedules.PolynomialDecay(0.0, 10, 1.0)


def constant_model(loss, **arguments):
    """It predicts 2, and stays so. For labels of 0, mse is 4 and mae is 2."""
    model = linear()
    model.set_weights([np.zeros((4, 1)), np.array([2.0])])
    model.compile(keras.optimizers.SGD(0.0), loss, **arguments)
    return model


def batch_losses(model, *callbacks, epochs=1):
    means = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: means.append(logs["loss"])
    )
    model.fit(X[:24], np.zeros(24), 8, epochs=epochs, callbacks=[*callbacks, watch], verbose=0)
    totals = np.reshape(means, (epochs, 3)) * [1, 2, 3]
    return np.diff(totals, prepend=0).ravel().tolist()


def test_values_match_numpy_with_sample_weights():
    rng = np.random.default_rng(0)
    for _ in range(10):
        labels, predictions = rng.normal(size=(2, 5, 3)).astype("float32")
        rows, weights = rng.random(5), rng.normal(size=3)
        terms = {
            "a": "mse",
            "b": keras.losses.MeanAbsoluteError(reduction="sum"),
            "c": lambda y, p: ops.max(p - y, axis=1),
        }
        error = predictions - labels
        expected = [
            np.mean(rows * np.mean(error**2, axis=1)),
            np.sum(rows * np.mean(np.abs(error), axis=1)),
            np.mean(rows * error.max(axis=1)),
        ]
        value = Combined(terms, weights)(labels, predictions, rows)
        assert float(value) == pytest.approx(weights @ expected, rel=1e-4, abs=1e-5)


def test_it_sums_in_float32():
    half = keras.losses.MeanAbsoluteError(dtype="float16")
    value = Combined({"a": half, "b": half})(np.zeros((1, 1)), np.full((1, 1), 60000.0))
    assert float(value) == 120000


def test_a_plain_model_trains_as_on_a_hand_written_sum_and_logs_each_term():
    def by_hand(y, p):
        return keras.losses.mean_squared_error(y, p) + 0.5 * keras.losses.mean_absolute_error(y, p)

    combined, rows = Combined(["mse", "mae"], {"mae": 0.5}), np.linspace(0, 2, len(X))
    ours, stock = linear(), linear()
    ours.compile("sgd", combined, weighted_metrics=combined.metrics())
    stock.compile("sgd", by_hand)
    for model in (ours, stock):
        model.fit(X, Y, sample_weight=rows, batch_size=8, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(ours.get_weights()[0], stock.get_weights()[0], rtol=1e-5)
    logs = {name: np.array(values) for name, values in ours.history.history.items()}
    np.testing.assert_allclose(logs["loss"], stock.history.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(logs["loss"], logs["mse_loss"] + 0.5 * logs["mae_loss"], rtol=1e-5)


def test_masks_apply():
    predictions = keras.layers.Masking()(np.array([[[1.0], [0.0]]], "float32"))
    assert float(Combined(["mse", "mae"])(np.array([[[3.0], [100.0]]]), predictions)) == 4 + 2


def test_set_weights_takes_effect_on_the_next_batch_with_no_new_trace():
    calls = []

    def mse(y, p):
        calls.append(1)
        return ops.square(y - p)

    combined = Combined([mse, "mae"], [1.0, RAMP])
    change = At(lambda: (combined.set_weights({"mse": 0.5, "mae": 3.0}), calls.clear()), batch=2)
    losses = batch_losses(constant_model(combined), combined.callback(), change)
    assert losses == pytest.approx([4, 4.2, 8])
    assert len(calls) == (keras.backend.backend() == "torch"), "PyTorch doesn't trace"


def test_a_schedule_follows_the_clock_across_fits_and_needs_the_callback():
    combined = Combined(["mse", "mae"], {"mae": RAMP})
    model = constant_model(combined)
    with pytest.raises(ValueError, match=r"pass `combined.callback\(\)`"):
        batch_losses(model)
    model = constant_model(combined)
    losses = batch_losses(model, combined.callback(), epochs=2) + batch_losses(
        model, combined.callback()
    )
    assert losses == pytest.approx([4 + 0.2 * step for step in range(9)], rel=1e-5)


def test_a_checkpoint_keeps_the_weights_but_for_an_edited_one():
    made = []

    def fit(filepath, *crash, first=1.0):
        combined, model = Combined(["mse", "mae"], [first, RAMP]), linear()
        model.compile("sgd", combined)
        made.append(combined)
        change = At(lambda: combined.set_weights({"mse": 0.1}), epoch=1)
        after = [combined.callback(), change, *crash]
        train(model, filepath, after=after, saving={"save_freq": 1, "resume": "always"})
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", At(batch=7))
    shutil.copytree("run", "edited")
    assert fit("run") == fit("whole")
    changing = At(lambda: made[-1].set_weights({"mse": 5}), batch=7)
    assert fit("edited", first=5.0) == fit("changed", changing)


def test_serialization():
    combined = Combined({"z": keras.losses.Huber(0.5), "a": "mae"}, [2.0, RAMP])
    combined.set_weights({"z": 3.0})
    model = linear()
    model.compile("adam", combined, metrics=combined.metrics())
    model.fit(X, Y, callbacks=[combined.callback()], verbose=0)
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    assert loaded.loss.get_config() == combined.get_config()
    assert (loaded.loss.names, loaded.loss.losses["z"].get_config()["delta"]) == (["z", "a"], 0.5)
    assert bits(loaded) == bits(model)
    assert "z_loss" in loaded.fit(X, Y, callbacks=[loaded.loss.callback()], verbose=0).history


def test_automatic_names_do_not_count_up():
    class Custom(keras.Loss):
        pass

    assert [Combined([Custom()]).names for _ in range(2)] == [["custom"]] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Combined([]), "must be a list or a dict"),
        (lambda: Combined(["mse", "mse"]), r"name of its own.*\['mse', 'mse'\]"),
        (lambda: Combined(["mse", None]), "Received: None"),
        (lambda: Combined(["msee"]), "msee"),
        (lambda: Combined(["mse", "mae"], [1.0]), "one entry for each of the 2 losses"),
        (lambda: Combined(["mse"], {"mae": 1.0}), "unknown name 'mae'"),
        (lambda: Combined(["mse"], [float("nan")]), "mse=nan"),
        (lambda: Combined(["mse"]).set_weights({"mse": RAMP}), "must be a finite number"),
        (lambda: Combined(["mse"], weighting="auto"), "weighting='auto'"),
        (lambda: Combined(["mse"], weighting="uncertainty")(X, X), "Supervised"),
        (lambda: Combined([keras.losses.Huber(reduction=None)])(X, X), "reduce to a scalar"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
