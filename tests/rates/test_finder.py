import random
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import optimizers

from kerasx import KerasxWarning, RateSweep, find_learning_rate
from kerasx._fit._clock import clock_of
from kerasx.models import Supervised
from tests.support import Crash, X, Y, batches, bits, classifier, linear, outcome

TARGETS = X @ np.arange(4.0, dtype="float32")


def test_the_losses_are_those_of_gradient_descent_until_it_diverges(capsys):
    model = linear(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(9.0, 5)))
    rows, weights = np.c_[X, np.ones(len(X))], np.r_[model.get_weights()[0][:, 0], 0]
    sweep = find_learning_rate(model, X, TARGETS, len(X), min_rate=1e-3, max_rate=100, steps=51)
    expected = []
    for rate in np.geomspace(1e-3, 100, 51)[: len(sweep.rates)]:
        errors = rows @ weights - TARGETS
        expected.append((rate, np.mean(errors**2)))
        weights = weights - rate * 2 * rows.T @ errors / len(X)
    np.testing.assert_allclose(np.c_[sweep.rates, sweep.losses][:28], expected[:28], 1e-3, 1e-5)
    # Gradient descent is stable up to this rate.
    limit = 1 / np.linalg.eigvalsh(rows.T @ rows / len(X))[-1]
    assert limit / 20 < sweep.suggestion < limit < sweep.rates[-1] < 100
    assert f"Suggestion: {sweep.suggestion:.2g}" in capsys.readouterr().out
    assert isinstance(model.optimizer.get_config()["learning_rate"], dict)
    pytest.importorskip("matplotlib").use("agg")
    assert sweep.plot("sweep.png").get_xscale() == "log" and Path("sweep.png").stat().st_size


def wrapped():
    (model := Supervised(classifier())).compile("adam", "sparse_categorical_crossentropy")
    return model


def unbuilt():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.filterwarnings("ignore:The loss did not fall")
@pytest.mark.parametrize(
    ("make", "is_trained"),
    [(wrapped, True), (unbuilt, False), pytest.param(wrapped, False, marks=pytest.mark.exhaustive)],
)
def test_training_is_as_if_there_had_been_no_sweep(mixed_float16, make, is_trained):
    def script(sweeps):
        model, data = make(), batches()
        if is_trained:
            model.fit(data, verbose=0)
        if sweeps:
            history = getattr(model, "history", None)
            assert find_learning_rate(model, data, steps=8, verbose=0).rates[0] == 1e-7
            assert model.history is history
        model.fit(X, Y, 8, verbose=0)
        model.fit(data, verbose=0)
        return outcome(model), clock_of(model), random.random(), np.random.rand()

    assert script(True) == script(False)


def test_an_error_leaves_the_model_as_it_was():
    def failing():
        yield from [(X, Y)] * 8
        raise Crash

    (model := linear()).fit(X, Y, verbose=0)
    before = bits(model)
    with pytest.raises(Exception, match=r"Crash|^$"):
        find_learning_rate(model, failing(), min_rate=0.01, verbose=0, shuffle=False)
    assert bits(model) == before and model.optimizer.get_config()["learning_rate"] < 0.06


def test_noise_gets_no_suggestion_and_a_fall_within_it_does():
    rng, rates = np.random.default_rng(0), np.geomspace(1e-7, 10, 100).tolist()
    fall = np.interp(range(100), [40, 70, 90], [0, -0.4, 0.4])
    for trend, expected in ((0, range(3)), (fall, range(49, 51))):
        sweeps = (RateSweep(rates, list(2 + trend + rng.normal(0, 0.1, 100))) for _ in range(50))
        assert sum(each.suggestion is not None for each in sweeps) in expected


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_that_is_used_up_ends_the_sweep():
    data = (each for each in [(X, Y)] * 5)
    with pytest.warns(KerasxWarning, match="did not fall"):
        sweep = find_learning_rate(linear(), data, min_rate=5, verbose=0, shuffle=False)
    assert len(sweep.rates) == 5 and sweep.suggestion is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"min_rate": 20}, "below `max_rate`"), ({"steps": 1}, "steps=1"), ({"epochs": 2}, "epochs")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_learning_rate(linear(), X, Y, **arguments)


def test_three_batches_whose_losses_differ_get_a_suggestion():
    targets = TARGETS[:36] + np.repeat(np.float32([0, 6, -6]), 12) * np.resize([1, -1], 36)
    model = linear(optimizer=optimizers.Adam())
    sweep = find_learning_rate(model, X[:36], targets, 12, shuffle=False, verbose=0)
    assert sweep.pass_length == 3
    assert 0.005 < sweep.suggestion < 0.5
