import json

import keras
import numpy as np
import pytest
from keras import ops

import kerasx
from kerasx.addons import callbacks, optimizers
from tests.addons.cases import Data
from tests.addons.contract import JIT, assert_resumes, reloaded
from tests.support import X, Y, bits, linear, only_on, restart, train

DATA = Data(3)
CYCLE = optimizers.Triangular2CyclicalLearningRate(0.01, 0.1, 2)
OPTIMIZERS = {
    "AdamW": lambda: optimizers.AdamW(CYCLE, 0.1, exclude_from_weight_decay=["bias"]),
    "SGDW": lambda: optimizers.SGDW(0.01, CYCLE, momentum=0.9),
    "LAMB": lambda: optimizers.LAMB(0.1, weight_decay=0.1, clipnorm=1.0),
    "RectifiedAdam": lambda: optimizers.RectifiedAdam(0.1, amsgrad=True, weight_decay=0.1),
    "AdaBelief": lambda: optimizers.AdaBelief(0.1, rectify=False, total_steps=9),
    "Lookahead": lambda: optimizers.Lookahead(optimizers.RectifiedAdam(0.1), 2),
    "SWA": lambda: optimizers.SWA(keras.optimizers.SGD(0.1), 1, 2),
    "MovingAverage": lambda: optimizers.MovingAverage("adam", dynamic_decay=True),
    "LazyAdam": lambda: optimizers.LazyAdam(0.1),
}


class Many(kerasx.models.StepModel):
    """Gives each optimizer two layers of its own, so that all share one compilation."""

    def __init__(self):
        super().__init__()
        self.parts = [two_layers(name) for name in OPTIMIZERS]

    def train_step(self, data):
        for part in self.parts:
            self.minimize(
                lambda f=part: self.mean_loss("mse", data[1], f(data[0])), part, part.name
            )


def two_layers(name=None):
    layers = [keras.layers.Dense(n, name=each, use_bias=False) for n, each in [(2, "a"), (1, "b")]]
    return keras.Sequential([keras.Input((4,)), *layers], name=name)


@pytest.mark.slow
def test_all_survive_a_kill_after_unfreezing():
    def build():
        keras.utils.set_random_seed(0)
        model = Many()
        model.compile({name: make() for name, make in OPTIMIZERS.items()})
        return model

    def schedule():
        return [kerasx.callbacks.FreezeSchedule({0: "a", 1: []}, verbose=0)]

    model, start = assert_resumes(build, DATA.reals, DATA.chance, callbacks=schedule), build()
    assert all(
        (a != b).all() for a, b in zip(model.get_weights(), start.get_weights(), strict=True)
    )


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compiled_under_mixed_precision_and_from_a_file(name, mixed_float16):
    keras.utils.set_random_seed(0)
    model = two_layers()
    scaled = keras.optimizers.LossScaleOptimizer(OPTIMIZERS[name](), 64.0)
    model.compile(scaled, "mse", jit_compile=JIT)
    losses = model.fit(DATA.reals, DATA.chance, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    loaded = reloaded(model)
    assert bits(loaded) == bits(model)
    assert loaded.optimizer.inner_optimizer.get_config() == scaled.inner_optimizer.get_config()


def walk(optimizer, steps, variables=None):
    variables = variables or [keras.Variable(DATA.reals[0])]
    for gradient in DATA.logits[:steps]:
        optimizer.apply([ops.convert_to_tensor(gradient)] * len(variables), variables)
    return variables[-1].numpy()


def test_a_wrapper_keeps_the_inner_clipping_and_accumulation():
    clipped = optimizers.Lookahead(keras.optimizers.SGD(1.0, clipvalue=0.01))
    expected = DATA.reals[0] - np.clip(DATA.logits[:6], -0.01, 0.01).sum(axis=0) / 2
    np.testing.assert_allclose(walk(clipped, 6), expected, atol=1e-6)
    summing = optimizers.Lookahead(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2), 2)
    expected = DATA.reals[0] - DATA.logits[:4].sum(axis=0) / 4
    np.testing.assert_allclose(walk(summing, 5), expected, atol=1e-6)


def test_slow_weights_start_from_what_was_loaded_after_the_build():
    optimizer, variable = optimizers.Lookahead("sgd"), keras.Variable(DATA.reals[1])
    optimizer.build([variable])
    variable.assign(DATA.reals[0])
    np.testing.assert_array_equal(
        walk(optimizer, 6, [variable]), walk(optimizers.Lookahead("sgd"), 6)
    )


def test_a_model_that_is_built_in_its_first_step_is_averaged():
    def average(*first):
        model = keras.Sequential([*first, keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(optimizers.MovingAverage("sgd", 0.5), "mse")
        model.fit(X, Y, shuffle=False, verbose=0)
        model.optimizer.swap_weights()
        return model.get_weights()

    np.testing.assert_equal(average(), average(keras.Input((4,))))


@pytest.mark.parametrize("kind", [optimizers.AdamW, optimizers.RectifiedAdam])
def test_a_factor_scales_the_rate_and_the_decay(kind):
    model = two_layers()
    model.compile(kind(learning_rate=0.1, weight_decay=0.2), "mse")
    kerasx.scale_rates(model, {"b": 0.5})
    alone = keras.Variable(model.weights[1].numpy())
    halved = kind(learning_rate=0.05, weight_decay=0.1 if kind is optimizers.AdamW else 0.2)
    model.optimizer.apply([ops.ones(each.shape) for each in model.weights], model.weights)
    halved.apply([ops.ones(alone.shape)], [alone])
    np.testing.assert_allclose(model.weights[1].numpy(), alone.numpy(), atol=1e-6)


def test_an_embedding_is_decayed_whole_and_a_callback_can_change_the_decay():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(3, 1, "ones")])
    model.compile(optimizers.SGDW(0.5, lr=0), "mse")
    model.train_on_batch(np.zeros((1, 2)), np.zeros((1, 2, 1)))
    model.optimizer.weight_decay = 0.25
    model.train_on_batch(np.zeros((1, 2)), np.zeros((1, 2, 1)))
    assert model.get_weights()[0].ravel().tolist() == [0.375] * 3


def test_an_edited_decay_starts_a_new_run(capsys):
    train(linear(optimizer=optimizers.SGDW(0.5)), epochs=1)
    restart()
    assert train(linear(optimizer=optimizers.SGDW(0.25)), epochs=2).epoch == [0, 1]
    assert "weight_decay: 0.5 -> 0.25" in capsys.readouterr().out


@pytest.mark.parametrize("update_weights", [False, True])
def test_the_keras_file_has_the_averages(update_weights):
    def fit(*listed):
        model = linear(optimizer=optimizers.MovingAverage(keras.optimizers.SGD(0.05), 0.5))
        model.fit(X, Y, shuffle=False, callbacks=listed, verbose=0)
        return model

    model, plain = fit(callbacks.AverageModelCheckpoint(update_weights, "m.keras")), fit()
    trained = plain.get_weights()
    plain.optimizer.swap_weights()
    assert not np.array_equal(trained[0], plain.get_weights()[0])
    np.testing.assert_equal(keras.models.load_model("m.keras").get_weights(), plain.get_weights())
    np.testing.assert_equal(model.get_weights(), plain.get_weights() if update_weights else trained)


def test_a_run_whose_time_was_up_goes_on(capsys):
    assert train(linear(), before=[callbacks.TimeStopping(0, verbose=1)]).epoch == [0]
    assert "Stopped after epoch 1" in capsys.readouterr().out
    restart()
    assert train(linear(), before=[callbacks.TimeStopping(999, verbose=1)]).epoch == [0, 1, 2]
    assert "Stopped" not in capsys.readouterr().out


def test_configs_of_schedules():
    for schedule in (CYCLE, optimizers.ExponentialCyclicalLearningRate(0.1, 1, 2, gamma=0.5)):
        config = json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
        assert float(keras.optimizers.schedules.deserialize(config)(6)) == float(schedule(6))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizers.AdamW(-1), "weight_decay=-1"),
        (lambda: optimizers.LAMB(exclude_from_weight_decay=["("]), "must be regexes"),
        (lambda: optimizers.Lookahead("sgd", use_ema=True), "inner `optimizer`"),
        (lambda: optimizers.SWA(keras.optimizers.SGD(loss_scale_factor=8)), "loss scale"),
        (lambda: optimizers.SWA("sgd").assign_average_vars([]), "no averages yet"),
        (lambda: callbacks.AverageModelCheckpoint(True, "cp.ckpt"), "must end in"),
        (lambda: train(linear(), after=[callbacks.AverageModelCheckpoint(True, "m.h5")]), "SGD"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_decay_can_be_a_variable_or_become_a_function_of_the_step():
    decay = keras.Variable(0.0, trainable=False)
    by_variable, by_step = optimizers.SGDW(decay, 0.0), optimizers.SGDW(lambda: None, 0.0)
    by_step.weight_decay = lambda: 0.5 * keras.ops.cast(by_step.iterations, "float32")
    raise_it = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: decay.assign(0.5))
    for optimizer in (by_variable, by_step):
        start = (model := linear(optimizer=optimizer)).get_weights()[0]
        model.fit(X[:4], Y[:4], epochs=2, callbacks=[raise_it], verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], start / 2)


@only_on("tensorflow")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_plain_tensorflow_variable_moves_as_one_of_keras(name):
    import tensorflow as tf

    found = walk(OPTIMIZERS[name](), 4, [tf.Variable(DATA.reals[0])])
    np.testing.assert_array_equal(found, walk(OPTIMIZERS[name](), 4))


def test_a_tensor_as_the_rate_and_a_function_as_the_decay_train_and_save():
    model = linear(optimizer=optimizers.AdamW(lambda: 0.25, ops.convert_to_tensor(0.125)))
    plain = linear(optimizer=optimizers.AdamW(0.25, 0.125))
    train(model, "model.keras", epochs=1)
    train(plain, epochs=1)
    loaded = keras.models.load_model("model.keras")
    for each in (loaded, plain):
        each.train_on_batch(X, Y)
    np.testing.assert_equal(loaded.get_weights(), plain.get_weights())


def test_lazy_adam_is_as_lazy_when_it_is_compiled():
    def weights(jit_compile):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(5, 1, "ones")])
        model.compile(optimizers.LazyAdam(0.25), "mse", jit_compile=jit_compile)
        for words in ([0, 0], [1, 2], [1, 1]):
            model.train_on_batch(np.array([words]), np.zeros((1, 2, 1)))
        return model.get_weights()[0].ravel()

    found = weights(JIT)
    np.testing.assert_allclose(found[[0, 3, 4]], [0.75, 1, 1], atol=1e-5)
    np.testing.assert_allclose(found, weights(False), atol=1e-6)


def with_two_optimizers():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width) for width in (3, 2, 1)]
    pairs = [(keras.optimizers.Adam(0.1), layers[:2]), (optimizers.SGDW(0.1, 0.1, 0.5), layers[2])]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(optimizers.MultiOptimizer(pairs), "mse")
    return model


@pytest.mark.slow
def test_several_optimizers_survive_a_kill_a_freeze_and_a_file():
    def schedule():
        return [kerasx.callbacks.FreezeSchedule({0: "bias", 1: []}, verbose=0)]

    model = assert_resumes(with_two_optimizers, DATA.reals, DATA.chance, callbacks=schedule)
    assert all(each.any() for each in model.get_weights())
    (model := with_two_optimizers()).train_on_batch(X, Y)
    loaded = reloaded(model)
    for each in (model, loaded):
        each.train_on_batch(DATA.reals, DATA.chance)
    assert bits(loaded) == bits(model)


def test_the_bars_show_the_logs_of_fit_and_evaluate(capsys):
    model, bars = linear(), callbacks.TQDMProgressBar(metrics_format="{name}={value:.2f}")
    arguments = {"batch_size": 8, "callbacks": [bars], "verbose": 0}
    logs = model.fit(X, Y, epochs=2, validation_data=(X, Y), **arguments).history
    printed = "".join(capsys.readouterr())
    assert f"loss={logs['loss'][1]:.2f} - val_loss={logs['val_loss'][1]:.2f}" in printed
    assert "Epoch 2/2" in printed and "5/5" in printed and "Training: 100%" in printed
    assert f"loss={model.evaluate(X, Y, **arguments):.2f}" in capsys.readouterr().err
