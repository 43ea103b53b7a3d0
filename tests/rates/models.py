"""A small network with a stem, two blocks and a head."""

import keras
import numpy as np

from tests.support import BACKEND, X

NAMES = ["stem", "block1", "block2", "head"]
TARGETS = np.sin(X[:, :1] + X[:, 1:2])
# Tracing would take most of the time, and other tests trace.
EAGERLY = {"run_eagerly": BACKEND == "tensorflow"}


def network(optimizer="adam", wrap=lambda model: model, **arguments):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, "tanh", bias_initializer="ones", name=n) for n in NAMES[:-1]]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, name="head")])
    (model := wrap(model)).compile(optimizer, "mse", **arguments)
    return model


def fit(model, epochs=1, **arguments):
    """An epoch is one batch."""
    return model.fit(X, TARGETS, len(X), epochs, verbose=0, shuffle=False, **arguments)


def assert_close(first, second, tolerance=1e-5):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)
