"""A variable that is unfrozen starts as under a new optimizer, and the others go on untouched."""

import keras
import numpy as np
import pytest
from keras import ops, optimizers

from kerasx import freeze, scale_rates, unfreeze
from kerasx.models import Supervised
from tests.rates.models import EAGERLY, assert_close
from tests.rates.test_factors import ALL, exhaustive


class Apart(keras.Model):
    """The gradient of each part is independent of the other."""

    def __init__(self):
        super().__init__()
        start = keras.initializers.Constant(0.5)
        self.early = keras.layers.Dense(2, kernel_initializer=start, name="early")
        self.late = keras.layers.Dense(2, kernel_initializer=start, name="late")
        self(np.ones((1, 3)))

    def call(self, x):
        return ops.concatenate([self.early(x), self.late(x)], axis=1)


X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = np.tile(X[:, :2] ** 2, 2)


def train(model, steps):
    model.fit(X, Y, 8, steps, verbose=0, shuffle=False)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("make", "batches", "wrap", "is_traced"),
    [
        (lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.05)), 1, Supervised, True),
        (lambda: optimizers.Nadam(0.05, gradient_accumulation_steps=2), 2, None, True),
        *(pytest.param(lambda k=k: k(0.05), 1, None, False, marks=exhaustive) for k in ALL),
    ],
)
def test_it_equals_a_new_optimizer(make, batches, wrap, is_traced):
    def compiled(network, wrap=None):
        (model := wrap(network) if wrap else network).compile(
            make(), "mse", **({} if is_traced else EAGERLY)
        )
        return model

    plain, after = compiled(Apart()), []
    for steps in (3, 4):
        train(plain, steps * batches)
        after.append(plain.early.get_weights())
    model = compiled(network := Apart(), wrap)
    freeze(model, "late")
    train(model, 4 * batches)
    unfreeze(model)
    train(model, 3 * batches)
    assert_close(
        [*network.late.get_weights(), *network.early.get_weights()], [*after[0], *after[1]]
    )


def test_loading_an_earlier_state_takes_the_counts_back():
    (model := Apart()).compile(optimizers.Adam(0.05), "mse")
    train(model, 2)
    model.save_weights("early.weights.h5")
    train(model, 6)
    expected = model.get_weights()
    for change in (freeze, unfreeze):
        change(model, "late")
        train(model, 1)
    model.load_weights("early.weights.h5")
    train(model, 6)
    assert_close(model.get_weights(), expected)


def test_a_schedule_and_a_factor_still_apply_to_the_first_update():
    model = Apart()
    model.compile(
        optimizers.Adam(optimizers.schedules.ExponentialDecay(0.08, 1, 0.5)), "mse", **EAGERLY
    )
    scale_rates(model, {"late": 0.1})
    freeze(model, "late")
    train(model, 3)
    unfreeze(model)
    train(model, 1)
    # Adam's first update is as large as its rate.
    assert_close([np.abs(model.late.get_weights()[0] - 0.5)], [np.full((3, 2), 0.001)], 1e-6)
