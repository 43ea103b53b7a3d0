import keras
import numpy as np
import pytest
from keras import ops

from kerasx import KerasxWarning
from kerasx.data import Batches
from kerasx.models import StepModel
from tests.support import BACKEND, X, Y, bits, in_process, only_on, outcome

TARGETS = X.sum(axis=1, keepdims=True) / 10


@keras.saving.register_keras_serializable("tests")
class Regressor(StepModel):
    """It has no `call`, and is unbuilt until it sees data."""

    def __init__(self, policy=None, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(1, kernel_initializer="zeros", dtype=policy)

    def error(self, data):
        x, y = data
        return {"error": ops.mean(ops.square(ops.cast(self.dense(x), "float32") - y))}

    def train_step(self, data):
        return self.minimize(lambda: self.error(data))

    def test_step(self, data):
        return self.error(data)


class InTwoHalves(Regressor):
    def train_step(self, data):
        # Listed before the layer is built, in the first step.
        variables = self.dense.trainable_variables
        terms, gradients = self.gradients(lambda: self.error(data), variables)
        self.apply_gradients([ops.clip(each, -9, 9) for each in gradients], variables)
        return terms


class Hooked(Regressor):
    def transform_gradients(self, gradients, variables):
        return [ops.clip(ops.nan_to_num(each), -9, 9) for each in gradients]


def true_gradients(x=X, y=TARGETS):
    """At zero weights."""
    return [-2 * x.T @ y / len(x), -2 * y.mean(axis=0)]


@pytest.mark.parametrize("kind", [Regressor, InTwoHalves, Hooked])
def test_gradients_are_true_and_an_overflow_skips_the_update(kind):
    """Only the layer is `mixed_float16`, which Keras doesn't notice."""
    model = kind("mixed_float16")
    model.compile(keras.optimizers.SGD(1.0), diagnostics=True)
    logs = model.train_on_batch(X, TARGETS * 1000, return_dict=True)
    assert (logs["skipped_steps"], logs["loss_scale"], logs["gradient_norm"]) == (1, 2**14, 0)
    assert logs["loss"] == pytest.approx(np.mean((TARGETS * 1000) ** 2), rel=1e-5)
    assert not any(each.any() for each in model.get_weights())

    logs = model.train_on_batch(X, TARGETS, return_dict=True)
    assert (logs["skipped_steps"], logs["loss_scale"]) == (0, 2**14)
    norm = np.sqrt(sum(np.sum(each**2) for each in true_gradients()))
    assert logs["gradient_norm"] == pytest.approx(norm, rel=1e-2)
    for weights, gradient in zip(model.get_weights(), true_gradients(), strict=True):
        np.testing.assert_allclose(weights, -gradient, atol=2e-3)


def test_the_hook_decides_what_is_applied():
    class Signed(Regressor):
        def transform_gradients(self, gradients, variables):
            return [ops.sign(each) for each in gradients]

    model = Signed()
    model.compile(keras.optimizers.SGD(0.5), jit_compile=BACKEND != "torch")
    model.train_on_batch(X, TARGETS)
    np.testing.assert_equal(model.get_weights(), [-np.sign(each) / 2 for each in true_gradients()])


def test_logs_are_means_weighted_by_batch_size():
    class Logging(Regressor):
        def __init__(self):
            super().__init__()
            self.rows = keras.metrics.Sum(name="rows")

        def train_step(self, data):
            x, y = data
            self.rows.update_state(ops.ones_like(y))
            self.compute_metrics(x, y, self.dense(x))
            return {**super().train_step(data), "first": ops.mean(x[:, 0]), "constant": 2}

        def test_step(self, data):
            self.compute_metrics(*data, self.dense(data[0]))
            return super().test_step(data)

    model = Logging()
    model.compile(keras.optimizers.SGD(0.0), metrics=["mae"])
    data = Batches(X, TARGETS, batch_size=16)
    history = model.fit(data, epochs=2, validation_data=(X[:5], TARGETS[:5]), verbose=0).history
    error, val_error = np.mean(TARGETS**2), np.mean(TARGETS[:5] ** 2)
    expected = {"loss": error, "error": error, "first": X[:, 0].mean(), "constant": 2, "rows": 37}
    expected |= {"val_loss": val_error, "val_error": val_error, "val_rows": 0}
    expected |= {"mae": np.abs(TARGETS).mean(), "val_mae": np.abs(TARGETS[:5]).mean()}
    assert {name: values[1] for name, values in history.items()} == pytest.approx(expected, 1e-5)


def test_every_added_loss_counts_and_only_its_own_variables_regularizers():
    class Twice(StepModel):
        def __init__(self):
            super().__init__()
            ones = {"kernel_initializer": "ones", "use_bias": False}
            self.used = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L1(1), **ones)
            self.other = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L1(50), **ones)
            self.penalty = keras.layers.ActivityRegularization(l1=1.0)

        def train_step(self, x):
            def loss():
                self.penalty(x), self.penalty(10 * x)
                return ops.mean(self.other(self.used(x)))

            return self.minimize(loss, self.used)

    model = Twice()
    model.compile(keras.optimizers.SGD(1.0, use_ema=True))
    history = model.fit(Batches(np.ones((2, 1))), verbose=0).history
    assert history == {"loss": [1 + (1 + 10) + 1]}
    np.testing.assert_equal(model.get_weights(), [[[-1]], [[1]]])


def test_a_two_pass_method_matches_numpy():
    class SharpnessAware(Regressor):
        def train_step(self, data):
            terms, first = self.gradients(lambda: self.error(data))
            before = [ops.copy(variable) for variable in self.trainable_variables]
            for variable, gradient in zip(self.trainable_variables, first, strict=True):
                variable.assign_add(0.5 * gradient)
            _, second = self.gradients(lambda: self.error(data))
            for variable, value in zip(self.trainable_variables, before, strict=True):
                variable.assign(value)
            self.apply_gradients(second)
            return {"loss": terms["error"]}

    model = SharpnessAware()
    model.dense.build(X.shape)
    model.compile(keras.optimizers.SGD(1.0))
    assert model.train_on_batch(X, TARGETS) == pytest.approx(np.mean(TARGETS**2))
    kernel, bias = (0.5 * each for each in true_gradients())
    expected = true_gradients(y=TARGETS - X @ kernel - bias)
    for weights, gradient in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weights, -gradient, rtol=1e-4)


def test_one_optimizer_for_two_parts_and_a_frozen_variable():
    class Parts(Regressor):
        def train_step(self, data):
            self.minimize(lambda: self.error(data), [self.dense.bias])
            return self.minimize(lambda: self.error(data), [self.dense.kernel])

    model = Parts()
    model.dense.build(X.shape)
    model.compile(keras.optimizers.SGD(0.5))
    model.train_on_batch(X, TARGETS)
    bias = -true_gradients()[1] / 2
    kernel = -true_gradients(y=TARGETS - bias)[0] / 2
    np.testing.assert_allclose(model.dense.kernel.numpy(), kernel, rtol=1e-4)
    model.dense.bias.trainable = False
    model.compile(keras.optimizers.SGD(0.5))
    model.train_on_batch(X, TARGETS)
    np.testing.assert_allclose(model.dense.bias.numpy(), bias, rtol=1e-4)


def test_a_model_without_call_saves_and_loads():
    model = Regressor()
    model.compile("adam", diagnostics=True)
    model.fit(X, TARGETS, verbose=0)
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    assert bits(loaded) == bits(model)
    for each in (model, loaded):
        each.fit(X, TARGETS, verbose=0)
    assert outcome(loaded) == outcome(model)


def with_step(train_step):
    def step(self, data):
        return train_step(self, lambda: self.error(data), data)

    return type("Faulty", (Regressor,), {"train_step": step})()


@pytest.mark.parametrize(
    ("step", "optimizer", "message"),
    [
        (lambda m, loss, data: loss(), "sgd", "updates nothing"),
        (lambda m, loss, data: m.minimize(lambda: m.dense(data[0])), "sgd", "must return scalars"),
        (lambda m, loss, data: {**m.minimize(loss), "x": data[0]}, "sgd", "but 'x' has shape"),
        (lambda m, loss, data: m.minimize(loss, has_aux=True), "sgd", r"return `\(loss, aux\)`"),
        (lambda m, loss, data: m.minimize(loss, "dense"), "sgd", "`variables` must be a layer"),
        (
            lambda m, loss, data: m.minimize(loss, keras.layers.Dense(1).add_weight(())),
            "sgd",
            "parts of the model",
        ),
        (lambda m, loss, data: (loss(), m.apply_gradients([])), "sgd", "each of the 2 variables"),
        (lambda m, loss, data: m.minimize(loss), {"a": "sgd", "b": "sgd"}, r"one of \['a', 'b'\]"),
        (lambda m, loss, data: m.minimize(loss, None, "a"), {"a": "sgd", "b": "sgd"}, "uses.*'b'"),
        (lambda m, loss, data: m.minimize(loss), {}, "must map names to optimizers"),
    ],
)
def test_mistakes_are_named_before_training(step, optimizer, message):
    model = with_step(step)
    began = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: pytest.fail("too late"))
    with pytest.raises((TypeError, ValueError), match=message):
        model.compile(optimizer)
        model.fit(X, TARGETS, callbacks=[began], verbose=0)


def test_missing_steps_and_unused_metrics():
    class TrainsOnly(Regressor):
        test_step = StepModel.test_step

    model = TrainsOnly()
    model.compile("sgd", metrics=["mae"])
    with pytest.raises(NotImplementedError, match=r"Validation needs `TrainsOnly.test_step"):
        model.fit(X, Y, validation_split=0.2)
    assert not model.dense.built
    with pytest.warns(KerasxWarning, match="never calls `compute_metrics`"):
        assert set(model.fit(X, TARGETS, verbose=0).history) == {"loss", "error"}


@only_on("jax")
def test_an_assignment_that_would_be_lost_is_an_error():
    outside = keras.Variable(0.0)
    model = with_step(lambda m, loss, data: (outside.assign(1.0), m.minimize(loss))[1])
    model.compile("sgd")
    with pytest.raises(ValueError, match="no part of the model"):
        model.fit(X, TARGETS, verbose=0)


def train_on_two_replicas():
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    class WithLossObject(Hooked):
        def error(self, data):
            return {"error": self.mean_loss("mse", data[1], self.dense(data[0]))}

    results = []
    for strategy in (
        tf.distribute.get_strategy(),
        tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]),
    ):
        with strategy.scope():
            model = WithLossObject()
            model.compile(keras.optimizers.Adam(0.1), diagnostics=True)
        history = model.fit(X[:32], TARGETS[:32], 8, epochs=2, shuffle=False, verbose=0).history
        results.append([*model.get_weights(), history["loss"], history["gradient_norm"]])
    for one, two in zip(*results, strict=True):
        np.testing.assert_allclose(two, one, rtol=1e-4)


@only_on("tensorflow")
def test_two_replicas_give_what_one_does():
    assert in_process(train_on_two_replicas) == 0


def test_a_loss_that_depends_on_nothing_is_an_error():
    def step(model, loss, data):
        loss()
        model.apply_gradients(model.gradients(lambda: ops.mean(data[0]))[1])

    model = with_step(step)
    model.compile("sgd")
    with pytest.raises(ValueError, match="must run inside `loss_fn`"):
        model.fit(X, TARGETS, verbose=0)


def test_an_overflow_skips_every_application_of_its_gradients():
    class Split(Regressor):
        def train_step(self, data):
            _, gradients = self.gradients(lambda: self.error(data))
            for gradient, variable in zip(gradients, self.trainable_variables, strict=True):
                self.apply_gradients([gradient + 1], [variable])

    model = Split("mixed_float16")
    model.compile("sgd")
    model.train_on_batch(X, TARGETS * 1000)
    assert not any(each.any() for each in model.get_weights())


def test_the_habits_of_keras_examples():
    """A `metrics` property, metrics updated beside the loss, and an evaluation before training."""

    class Habitual(Regressor):
        def __init__(self):
            super().__init__()
            self.rows = keras.metrics.Sum(name="rows")

        @property
        def metrics(self):
            return [self.rows]

        def error(self, data):
            self.rows.update_state(ops.ones_like(data[1]))
            self.compute_metrics(*data, self.dense(data[0]))
            return super().error(data)

    model = Habitual()
    model.compile(keras.optimizers.SGD(0.0))
    model.evaluate(X, TARGETS, verbose=0)
    history = model.fit(X, TARGETS, validation_data=(X, TARGETS), verbose=0).history
    assert history["rows"] == history["val_rows"] == [37]
    assert history["val_loss"] == pytest.approx(history["loss"])


def test_a_failed_step_leaves_the_model_as_it_was():
    model = Regressor()
    model.compile("adam")
    model.fit(X, TARGETS, batch_size=64, verbose=0)
    narrow = X[:, :3]
    failures = [
        lambda: model.fit(narrow, TARGETS, verbose=0),
        lambda: model.train_on_batch(narrow, TARGETS),
        lambda: model.evaluate(narrow, TARGETS, verbose=0),
        lambda: model.predict(X, verbose=0),  # It has no `call`.
        lambda: model.predict_on_batch(X),
    ]
    model.evaluate(X, TARGETS, batch_size=64, verbose=0)
    for number, fail in enumerate(failures):
        # In a graph that TensorFlow has traced for any shape, the error is its own.
        with pytest.raises(Exception, match=r"shape|size-incompatible|call"):
            fail()
        kernel, bias = model.get_weights()
        model.set_weights([kernel, bias + number])
        before = bits(model)
        model.evaluate(X, TARGETS, batch_size=64, verbose=0)
        assert bits(model) == before
    # A graph of TensorFlow's may have counted the step before it failed.
    counted = model.optimizer.iterations.numpy()
    assert counted in ((1, 2, 3) if keras.backend.backend() == "tensorflow" else (1,))
    model.fit(X, TARGETS, batch_size=64, verbose=0)
    assert model.optimizer.iterations.numpy() == counted + 1
