import keras
import numpy as np
import pytest
from keras import ops

from kerasx.losses import Combined
from kerasx.models import Supervised
from tests.support import X, linear

TARGETS = X[:, :1] + X[:, 1:2]
WEIGHTS = np.array([2.0, 0.5])


def large(labels, predictions):
    return 1000 * ops.square(predictions - labels - 1)[:, 0]


def by_hand(weighting, epochs):
    """SGD on a linear model in NumPy. Returns its kernel, and each epoch's last weights."""
    kernel, factors, logged = np.zeros((4, 1)), np.ones(2), []
    terms_so_far, epoch_means = [], []
    for _ in range(epochs):
        if weighting == "dwa" and len(epoch_means) > 1:
            odds = np.exp(epoch_means[-1] / epoch_means[-2] / 2)
            factors = 2 * odds / odds.sum()
        total = 0
        for start in range(0, len(X), 16):
            x, y = X[start : start + 16], TARGETS[start : start + 16]
            errors = np.hstack([x @ kernel - y, x @ kernel - y - 1])
            terms_so_far.append(np.mean(errors**2, axis=0) * [1, 1000])
            total += terms_so_far[-1] * len(x)
            if weighting == "normalized":
                ages = np.arange(len(terms_so_far))[::-1]
                factors = 1 / np.average(terms_so_far, axis=0, weights=0.99**ages)
            slopes = 2 * x.T @ errors * [1, 1000] / len(x)
            kernel = kernel - RATES[weighting] * slopes @ (WEIGHTS * factors)[:, None]
        epoch_means.append(total / len(X))
        logged.append(WEIGHTS * factors)
    return kernel, np.array(logged)


RATES = {"normalized": 0.05, "dwa": 2e-4}


@pytest.mark.parametrize("weighting", RATES)
def test_training_follows_the_definition_and_validation_has_the_fixed_weights(weighting):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = Supervised(keras.Sequential([keras.Input((4,)), dense]))
    loss = Combined(["mse", large], WEIGHTS, weighting)
    model.compile(keras.optimizers.SGD(RATES[weighting]), loss)
    arguments = {"epochs": 4, "shuffle": False, "validation_data": (X, TARGETS), "verbose": 0}
    logs = model.fit(X, TARGETS, 16, validation_batch_size=len(X), **arguments).history
    kernel, weights = by_hand(weighting, 4)
    np.testing.assert_allclose(dense.kernel.numpy(), kernel, atol=1e-5)
    np.testing.assert_allclose(
        np.transpose([logs["mse_weight"], logs["large_weight"]]), weights, 1e-4
    )
    assert list(model.term_weights().values()) == pytest.approx(weights[-1], rel=1e-4)
    terms = np.array([logs["val_mse_loss"], logs["val_large_loss"]])
    np.testing.assert_allclose(logs["val_loss"], WEIGHTS @ terms, 1e-5)
    model.compile("sgd", ["mse", large])
    assert len(model.weights) == 1


@pytest.mark.parametrize("weighting", RATES)
@pytest.mark.exhaustive
def test_terms_that_are_zero_negative_or_once_infinite_keep_sound_weights(weighting):
    terms = {"mse": "mse", "zero": lambda y, p: 0 * p, "below": lambda y, p: ops.tanh(p) - 5}
    model = Supervised(linear())
    model.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0),
        Combined(terms, weighting=weighting),
    )
    targets = np.where(np.arange(len(X))[:, None] == 9, 3e38, TARGETS)
    model.fit(X, targets, 8, epochs=3, shuffle=False, verbose=0)
    assert all(0.1 < weight < 2 for weight in model.term_weights().values())


def test_a_plain_model_is_refused():
    model = linear()
    model.compile("sgd", Combined(["mse", "mae"], weighting="dwa"))
    with pytest.raises((ValueError, RuntimeError), match="Supervised"):
        model.fit(X, TARGETS, verbose=0)


def test_what_would_mix_up_the_statistics_is_refused():
    model, loss = Supervised(linear()), Combined(["mse", "mae"], weighting="dwa")
    with pytest.raises(ValueError, match="one for 2 outputs"):
        model.compile("sgd", {"a": loss, "b": loss})
    model.compile("sgd", loss)
    with pytest.raises(ValueError, match="needs `fit`"):
        model.train_on_batch(X, TARGETS)
