"""The reference is stock Keras, on the data without the bad batches."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasx
from kerasx.callbacks import ModelCheckpoint, RecoverOnNaN
from tests.recovery.models import (
    IN_ORDER,
    X,
    Y,
    assert_same,
    line,
    regressor,
    spoiled,
    two_updates,
    values,
    without,
)
from tests.support import BACKEND, only_on


def sgd(**arguments):
    return keras.optimizers.SGD(0.02, momentum=0.9, **arguments)


MODELS = {
    "several steps at once": lambda: regressor(sgd, steps_per_execution=5),
    "accumulation": lambda: regressor(lambda: sgd(gradient_accumulation_steps=3, use_ema=True)),
    "loss scale": lambda: regressor(lambda: keras.optimizers.LossScaleOptimizer(sgd())),
    "XLA": lambda: regressor(sgd, jit_compile=BACKEND != "torch"),
    "Supervised": lambda: regressor(sgd, wrap=kerasx.models.Supervised),
    "two updates": two_updates,
}


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    "kind", [pytest.param(n, marks=[pytest.mark.slow] * (n != "XLA")) for n in MODELS]
)
def test_a_bad_batch_leaves_no_trace(kind, capsys):
    reference = MODELS[kind]()
    reference.fit(*without([0, 3, 11], X, Y), epochs=2, **IN_ORDER)
    model, recover = MODELS[kind](), RecoverOnNaN()
    x, y = spoiled(X, 13, value=np.inf), spoiled(Y, 2, 47)
    history = model.fit(x, y, epochs=2, callbacks=[recover], **IN_ORDER).history
    assert_same(model, reference)
    assert history["skipped_batches"] == [3, 3]
    assert [each[:2] for each in recover.events] == [(n, "skip") for n in (1, 4, 12, 13, 16, 24)]
    assert [each.cause for each in recover.events[:3]] == [
        "the label isn't finite in row 2 of the batch",
        "the input isn't finite in row 1 of the batch",
        "the label isn't finite in row 3 of the batch",
    ]
    assert capsys.readouterr().out == (
        "Skipped the batch of step 1: the label isn't finite in rows 2, 47 of the arrays.\n"
    )


@pytest.mark.slow
def test_an_overflow_is_left_to_the_loss_scale(mixed_float16):
    def scaled():
        return line(keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=2.0**20))

    reference, model, recover = scaled(), scaled(), RecoverOnNaN(patience=2)
    reference.fit(X, Y, **IN_ORDER)
    model.fit(X, Y, callbacks=[recover], **IN_ORDER)
    assert 0 < int(model.optimizer.iterations) < 10 and not recover.events
    assert_same(model, reference)


def test_the_model_trains_as_before_without_the_callback_and_is_traced_once():
    traces = []

    def loss(y, predicted):
        traces.append(1)
        return ops.mean((y - predicted) ** 2)

    model, recover, y = line(), RecoverOnNaN(), spoiled(Y, 5)
    model.compile("sgd", loss)
    for _ in range(2):
        traces.clear()
        model.fit(X, y, callbacks=[recover], **IN_ORDER)
    assert [each.step for each in recover.events] == [2, 14]
    assert len(traces) == (12 if BACKEND == "torch" else 0)
    assert np.isnan(model.fit(X, y, **IN_ORDER).history["loss"]).all()


def test_a_gradient_that_is_not_finite_is_named():
    def rooted():
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(1, use_bias=False, name="below")
        root = keras.layers.Lambda(lambda z: ops.sqrt(ops.square(z)))
        model = keras.Sequential([keras.Input((4,)), dense, root, keras.layers.Dense(1)])
        model.compile(sgd(), "mse")
        return model

    reference, model, recover = rooted(), rooted(), RecoverOnNaN()
    reference.fit(*without([1], X, Y), **IN_ORDER)
    model.fit(spoiled(X, 6, value=0), Y, callbacks=[recover], **IN_ORDER)
    assert_same(model, reference)
    cause = "the loss is finite, but the gradient of below/kernel has nan"
    assert recover.events == [(2, "skip", cause)]


def test_an_outlier_that_only_spoils_the_batch_statistics_is_skipped():
    def normalizing():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(sgd(), "mse")
        return model

    reference, model, recover = normalizing(), normalizing(), RecoverOnNaN()
    reference.fit(*without([1], X, Y), **IN_ORDER)
    x = X.copy()
    x[4:8, 0] = [2e19, -2e19, 2e19, -2e19]
    model.fit(x, Y, callbacks=[recover], **IN_ORDER)
    assert_same(model, reference)
    cause = "the loss is finite, but the statistics of layer norm aren't"
    assert recover.events == [(2, "skip", cause)]


def test_spikes_are_skipped_and_a_new_level_is_not():
    x, y = np.tile(X, (8, 1)), np.tile(Y, (8, 1))
    reference, model, recover = line(), line(), RecoverOnNaN(spike=6)
    reference.fit(*without([60, 62], x, y), **IN_ORDER)
    # The first spike is far higher, and must not hide the second.
    spiked = spoiled(spoiled(y, 240, value=1e6), 248, value=100)
    model.fit(x, spiked, callbacks=[recover], **IN_ORDER)
    assert_same(model, reference)
    assert [(n.step, n.cause[:21]) for n in recover.events] == [
        (61, "the loss has a spike,"),
        (63, "the loss has a spike,"),
    ]
    recover = RecoverOnNaN(spike=6)
    history = model.fit(x, np.r_[y[:160], y[160:] + 100], callbacks=[recover], **IN_ORDER).history
    assert (history["skipped_batches"], history["rollbacks"]) == ([10], [0])
    assert values(model)[1] > 50


def test_an_epoch_of_skipped_batches_is_not_the_best():
    save = ModelCheckpoint("best.keras", "loss", save_best_only=True, save_freq=1)
    callbacks = [RecoverOnNaN(), save, keras.callbacks.TerminateOnNaN()]
    history = line().fit(X[:8], spoiled(Y, 0, 4)[:8], epochs=2, callbacks=callbacks, **IN_ORDER)
    assert np.isnan(history.history["loss"]).tolist() == [True, True] and save.best is None


@only_on("jax")
def test_jax_runs_ahead_of_the_verdicts():
    recover, seen = RecoverOnNaN(), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: seen.append(len(recover.events))
    )
    line().fit(X[:24], spoiled(Y, 0)[:24], callbacks=[recover, note], **IN_ORDER)
    assert seen == [0] * 6 and len(recover.events) == 1


def test_a_step_that_cannot_be_guarded_is_an_error():
    class Opaque(keras.Sequential):
        def train_step(self, *arguments):
            logs = {"score": ops.zeros(())}
            return (logs, arguments[0]) if BACKEND == "jax" else logs

    model = Opaque([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"can't guard `Opaque\.train_step`"):
        model.fit(X, Y, callbacks=[RecoverOnNaN()], **IN_ORDER)


@pytest.mark.parametrize(
    "arguments", [{"spike": 0}, {"patience": 0}, {"rate_factor": 2}, {"max_rollbacks": -1}]
)
def test_bad_arguments_are_named(arguments):
    [(name, value)] = arguments.items()
    with pytest.raises(ValueError, match=f"`{name}` must be .* Received: {name}={value}"):
        RecoverOnNaN(**arguments)
