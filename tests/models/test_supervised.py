import keras
import numpy as np
import pytest
from keras import ops

from kerasx import KerasxWarning, checkpoints
from kerasx.data import Batches
from kerasx.losses import Combined
from kerasx.models import Supervised
from tests.support import (
    BACKEND,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    bits,
    classifier,
    linear,
    only_on,
    outcome,
    train,
)

WEIGHTS = np.linspace(0.5, 2, len(X), dtype="float32")


def regularized():
    keras.utils.set_random_seed(0)
    # On TensorFlow, stock `fit` can't add a half-precision activity loss.
    activity = "l1" if keras.config.dtype_policy().name == "float32" else None
    first = keras.layers.Dense(6, kernel_regularizer="l2", activity_regularizer=activity)
    middle = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    last = keras.layers.Dense(3, activation="softmax", dtype="float32")
    return keras.Sequential([keras.Input((4,)), first, *middle, last])


def stock_and_ours(make_network, make_arguments, *data, callbacks=list, **fit_arguments):
    results = []
    for wrap in (lambda network: network, Supervised):
        model = wrap(make_network())
        model.compile(**make_arguments())
        arguments = {"batch_size": 8, "epochs": 3, "verbose": 0, **fit_arguments}
        history = model.fit(*data, callbacks=callbacks(), **arguments).history
        results.append((model, history))
    (stock, stock_history), (ours, history) = results
    assert history.keys() == stock_history.keys()
    for name, values in stock_history.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-5, err_msg=name)
    return stock, ours


def assert_close(ours, stock):
    for mine, theirs in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_three_epochs_equal_stock_fit(policy):
    def arguments():
        metrics = {"metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
        return {"optimizer": "adam", "loss": "sparse_categorical_crossentropy", **metrics}

    keras.config.set_dtype_policy(policy)
    try:
        extras = {"sample_weight": WEIGHTS, "validation_data": VALIDATION}
        stock, ours = stock_and_ours(regularized, arguments, X, Y, **extras)
    finally:
        keras.config.set_dtype_policy("float32")
    assert bits(ours) == bits(stock)
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(stock.evaluate(X, Y, verbose=0))


def multi_optimizer():
    by_path = keras.optimizers.OptimizerMap(keras.optimizers.SGD(name="rest"))
    by_path[".*bias"] = keras.optimizers.Adam(name="biases")
    return keras.optimizers.MultiOptimizer(by_path)


def everything():
    return keras.optimizers.AdamW(
        0.05, global_clipnorm=0.5, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5
    )


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (everything, {"steps_per_execution": 2}),
        (multi_optimizer, {"run_eagerly": True}),
        (lambda: keras.optimizers.SGD(loss_scale_factor=8), {"jit_compile": BACKEND != "torch"}),
    ],
)
def test_optimizer_features_and_rate_callbacks_work_as_in_stock_fit(optimizer, options):
    stock, ours = stock_and_ours(
        regularized,
        lambda: {"optimizer": optimizer(), "loss": "sparse_categorical_crossentropy", **options},
        X,
        Y,
        callbacks=lambda: [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)],
    )
    assert_close(ours, stock)


def test_masks_reach_the_loss_and_the_metrics():
    def make_network():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(4, 3, mask_zero=True), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *layers])

    tokens = np.array([[1, 2, 0], [3, 0, 0]] * 4)
    targets = np.where(tokens > 0, 1.0, 1000.0)[..., None]
    stock, ours = stock_and_ours(make_network, lambda: {"loss": "mse"}, tokens, targets)
    assert_close(ours, stock)
    ours.compile("sgd", ["mse", "mae"], metrics=[keras.metrics.MeanAbsoluteError()])
    assert max(values[0] for values in ours.fit(tokens, targets, verbose=0).history.values()) < 5


def two_heads():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    heads = [keras.layers.Dense(1, name=name)(inputs) for name in ("kind", "box")]
    return keras.Model(inputs, heads)


def test_a_dict_has_a_loss_for_each_output_as_in_keras():
    def arguments():
        return {
            "loss": {"box": "mae", "kind": "mse"},
            "loss_weights": {"box": 3.0, "kind": 0.5},
            "metrics": {"box": ["mse"]},
        }

    stock, ours = stock_and_ours(two_heads, arguments, X, {"kind": X[:, 0], "box": X[:, 1]})
    assert_close(ours, stock)


def test_a_list_is_summed_and_each_term_sees_everything():
    def kind(labels, predictions):
        return ops.square(labels[0] - predictions[0][:, 0])

    def gap(labels, predictions):
        return ops.abs(labels[1] - (predictions[1] - predictions[0])[:, 0])

    model = Supervised(two_heads())
    model.compile(keras.optimizers.SGD(0.0), [kind, gap], [2.0, 0.5])
    logs = model.fit(X, (X[:, 0], X[:, 1]), sample_weight=WEIGHTS, batch_size=8, verbose=0).history
    first, second = (each[:, 0] for each in model.predict(X, verbose=0))
    expected = {
        "kind_loss": np.mean(WEIGHTS * (X[:, 0] - first) ** 2),
        "gap_loss": np.mean(WEIGHTS * np.abs(X[:, 1] - (second - first))),
    }
    expected["loss"] = 2 * expected["kind_loss"] + 0.5 * expected["gap_loss"]
    assert {name: values[0] for name, values in logs.items()} == pytest.approx(expected, rel=1e-5)
    model.compile("sgd", Combined(["mse", "mae"]))
    with pytest.raises(ValueError, match="dict that has a loss for each output"):
        model.fit(X, (X[:, 0], X[:, 1]), verbose=0)


def test_a_tuple_of_labels_for_one_output():
    def between(labels, predictions):
        low, high = labels
        return ops.relu(low - predictions[:, 0]) + ops.relu(predictions[:, 0] - high)

    model = Supervised(linear())
    model.compile(loss=between)
    expected = np.mean(np.maximum(np.abs(model.predict(X, verbose=0)[:, 0]) - 0.5, 0))
    bounds = np.full(len(X), -0.5), np.full(len(X), 0.5)
    assert model.evaluate(X, bounds, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_data_without_labels():
    def fit(width, *labels, **arguments):
        keras.utils.set_random_seed(0)
        model = Supervised(keras.Sequential([keras.layers.Dense(width)]), **arguments)
        model.compile("sgd", "mse")
        model.fit(X, *labels, verbose=0)
        return bits(model)

    assert fit(4) == fit(4, X)
    assert fit(1, inputs_as_targets=True) == fit(1, X)
    for width, arguments in ((1, {}), (4, {"inputs_as_targets": False})):
        with pytest.raises(ValueError, match="The data has no labels"):
            fit(width, **arguments)


def scheduled(seed=0, weighting="uncertainty", **arguments):
    model = Supervised(linear(seed))
    ramp = keras.optimizers.schedules.PolynomialDecay(0.0, 10, 1.0)
    model.compile("adam", Combined(["mse", "mae"], [1.0, ramp], weighting), **arguments)
    return model


def test_a_schedule_follows_each_batch_also_within_an_execution():
    model = scheduled(weighting=None, steps_per_execution=2)
    model.optimizer.learning_rate = 0.0
    model.set_weights([np.zeros((4, 1)), np.array([2.0]), np.array(0)])
    history = model.fit(X[:32], np.zeros(32), batch_size=8, epochs=2, verbose=0).history
    assert history["loss"] == pytest.approx([4 + 2 * 0.15, 4 + 2 * 0.55])
    assert model.term_weights() == pytest.approx({"mse": 1.0, "mae": 0.8})


def test_uncertainty_weights_settle_at_the_inverse_of_each_loss():
    network = linear()
    network.set_weights([np.zeros((4, 1)), np.array([2.0])])
    network.trainable = False
    model = Supervised(network)
    model.compile(keras.optimizers.SGD(0.5), Combined(["mse", "mae"], weighting="uncertainty"))
    model.fit(X, np.zeros(len(X)), batch_size=1, verbose=0)
    assert model.term_weights() == pytest.approx({"mse": 1 / 4, "mae": 1 / 2}, rel=1e-3)


def test_it_saves_and_loads_with_its_optimizer_and_its_loss():
    model = scheduled(metrics=["mae"])
    model.fit(X, Y, verbose=0)
    model.loss.set_weights({"mse": 0.25})
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    assert loaded.term_weights() == model.term_weights()
    for each in (model, loaded):
        each.fit(X, Y, verbose=0)
    assert outcome(loaded) == outcome(model)
    model.network.save("network.keras")
    plain = keras.models.load_model("network.keras")
    np.testing.assert_array_equal(plain.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.slow
def test_a_checkpoint_resumes_it_with_changed_weights_and_fits_the_plain_network():
    def fit(filepath, seed, *crash):
        model = scheduled(seed, metrics=["mae"])
        change = At(lambda: model.loss.set_weights({"mse": 0.25}), epoch=1)
        arguments = {"saving": {"save_freq": 1}, "validation_data": VALIDATION}
        train(model, filepath, after=[change, *crash], **arguments)
        return model

    whole = fit("whole", 0)
    with pytest.raises(Crash):
        fit("run", 0, At(batch=7))
    assert outcome(fit("run", 1)) == outcome(whole)
    for other in (linear(2), Supervised(linear(2))):
        checkpoints.restore(other, "run")
        np.testing.assert_equal(other.get_weights(), whole.network.get_weights())


def test_a_plain_checkpoint_restores_into_the_wrapper():
    train(plain := classifier(), epochs=1)
    checkpoints.restore(wrapped := Supervised(classifier(1)), "run")
    np.testing.assert_equal(wrapped.get_weights(), plain.get_weights())


@only_on("tensorflow")
def test_sparse_gradients():
    def make_network():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.layers.Embedding(3, 1), keras.layers.Flatten()])

    for diagnostics in (False, True):
        stock, ours = make_network(), Supervised(make_network())
        stock.compile("sgd", "mse")
        ours.compile("sgd", "mse", diagnostics=diagnostics)
        for model in (stock, ours):
            model.fit(Y[:, None], X[:, 0], verbose=0)
        assert_close(ours, stock)


def test_a_term_over_several_outputs_gets_their_mask_and_can_be_monitored():
    def first(labels, predictions):
        return keras.losses.mean_squared_error(labels, predictions["a"])

    tokens = keras.Input((2,), dtype="int32")
    embedded = keras.layers.Embedding(2, 1, "zeros", mask_zero=True)(tokens)
    model = Supervised(
        keras.Model(tokens, {name: keras.layers.Dense(1)(embedded) for name in "ab"})
    )
    model.compile(keras.optimizers.SGD(0.0), [first])
    x, y = np.array([[1, 0]]), np.array([[[2.0], [100.0]]])
    stop = keras.callbacks.EarlyStopping("first_loss")
    assert model.fit(x, y, epochs=5, callbacks=[stop], verbose=0).history["first_loss"] == [4, 4]


LABELS = {"kind": X[:, :1], "box": X[:, 1:2]}
BY_OUTPUT = {"kind": WEIGHTS, "box": 3 * WEIGHTS[::-1]}


def heads_by_name():
    network = two_heads()
    return keras.Model(network.input, dict(zip(network.output_names, network.outputs, strict=True)))


def error_of(key):
    return lambda y, p: keras.losses.mean_squared_error(y[key], p[key])


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("make_network", "terms", "arrange"),
    [
        (heads_by_name, {"kind": "kind", "box": "box"}, dict),
        (two_heads, {"first": 0, "second": 1}, lambda parts: tuple(parts.values())),
        (two_heads, {"box": 1, "kind": 0}, lambda parts: tuple(parts.values())),
    ],
    ids=["by key", "by position", "by the output's name"],
)
def test_each_term_gets_the_sample_weights_of_its_output(make_network, terms, arrange):
    stock, ours = make_network(), Supervised(make_network())
    stock.compile("sgd", "mse")
    ours.compile("sgd", Combined({name: error_of(key) for name, key in terms.items()}))
    labels, weights = arrange(LABELS), arrange(BY_OUTPUT)
    for model in (stock, ours):
        model.fit(X, labels, sample_weight=weights, shuffle=False, batch_size=64, verbose=0)
    assert_close(ours, stock)
    expected = stock.evaluate(X, labels, sample_weight=weights, verbose=0)[0]
    data = Batches(X, labels, weights, shuffle=False)
    assert ours.evaluate(data, verbose=0)[0] == pytest.approx(expected, rel=1e-5)


def test_a_guess_at_a_terms_sample_weights_is_never_silent():
    model = Supervised(heads_by_name())
    model.compile("sgd", Combined({"a": error_of("box"), "b": error_of("kind")}))
    with pytest.warns(KerasxWarning, match="order of its keys: {'a': 'box', 'b': 'kind'}"):
        guessed = model.evaluate(X, LABELS, sample_weight=BY_OUTPUT, verbose=0)[0]
    model.network.compile("sgd", "mse")
    expected = model.network.evaluate(X, LABELS, sample_weight=BY_OUTPUT, verbose=0)[0]
    assert guessed == pytest.approx(expected, rel=1e-5)

    model.compile("sgd", Combined({"both": error_of("kind")}))
    for method in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"the terms \['both'\] belong to none"):
            method(X, LABELS, sample_weight=BY_OUTPUT)
    # Keras repeats one array for each output, which leaves no doubt.
    logs = model.fit(Batches(X, LABELS, WEIGHTS, batch_size=64), verbose=0).history
    assert set(logs) == {"loss", "both_loss"}
    with pytest.warns(KerasxWarning, match="belong to none"):
        model.fit(Batches(X, LABELS, BY_OUTPUT, batch_size=64), verbose=0)


def constant_heads():
    """They predict 2 and 3."""
    network = two_heads()
    network.set_weights([np.zeros((4, 1)), np.array([2.0]), np.zeros((4, 1)), np.array([3.0])])
    network.trainable = False
    return Supervised(network)


def test_a_combined_for_one_output_is_logged_and_learns_its_weights():
    ramp = keras.optimizers.schedules.PolynomialDecay(0.0, 100, 1.0)
    learned = Combined(["mse", "mae"], weighting="uncertainty")
    model = constant_heads()
    model.compile(
        keras.optimizers.SGD(0.5), {"box": Combined(["mse", "mae"], [2.0, ramp]), "kind": learned}
    )
    logs = model.fit(X, [np.zeros((len(X), 1))] * 2, batch_size=1, verbose=0).history
    terms = {"kind_mse": 4, "kind_mae": 2, "box_mse": 9, "box_mae": 3}
    assert {name: logs[f"{name}_loss"][0] for name in terms} == pytest.approx(terms)
    weights = {"kind_mse": 1 / 4, "kind_mae": 1 / 2, "box_mse": 2, "box_mae": 0.37}
    assert model.term_weights() == pytest.approx(weights, rel=1e-3)


def test_one_combined_may_serve_several_outputs():
    model, shared = constant_heads(), Combined(["mse", "mae"])
    model.compile("sgd", {"box": shared, "kind": shared})
    zeros = [np.zeros((len(X), 1))] * 2
    logs = model.evaluate(X, zeros, verbose=0, return_dict=True)
    assert (logs["kind_mse_loss"], logs["box_mse_loss"], logs["loss"]) == (4, 9, 18)
    model.compile("sgd", ["mse", shared])
    assert model.evaluate(X, zeros, verbose=0, return_dict=True)["box_mae_loss"] == 3
    assert model.term_weights() == {"box_mse": 1, "box_mae": 1}


def test_a_stateful_rnn_carries_its_state_from_batch_to_batch():
    keras.utils.set_random_seed(0)
    rnn = keras.layers.LSTM(1, stateful=True, unroll=True)
    model = Supervised(keras.Sequential([keras.Input((2, 2), batch_size=4), rnn]))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x, y = X[:12].reshape(12, 2, 2), X[:12, :1]
    outputs = np.vstack([ops.convert_to_numpy(model.network(each)) for each in np.split(x, 3)])
    arguments = {"batch_size": 4, "verbose": 0}
    rnn.reset_state()
    [loss] = model.fit(x, y, shuffle=False, **arguments).history["loss"]
    assert loss == pytest.approx(np.mean((outputs - y) ** 2), rel=1e-5)
    np.testing.assert_allclose(rnn.states[0].numpy(), outputs[-4:], rtol=1e-5)
    rnn.reset_state()
    np.testing.assert_allclose(model.predict(x, **arguments), outputs, rtol=1e-5)
