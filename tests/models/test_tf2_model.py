"""Steps with a tape, beside what the real TensorFlow 2.15 computed (`make tf2-fixture`)."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest

import kerasx
from kerasx.callbacks import ModelCheckpoint, RecoverOnNaN
from kerasx.models import StepModel, TF2Model
from tests.support import BACKEND, ROOT, At, Crash, X, Y, only_on, restart

with_tensorflow = only_on("tensorflow")
if BACKEND == "tensorflow":
    import tensorflow as tf

    from tests.models import tf2_steps

NAMES = ["classifier", "gan", "vae", "distiller", "detector"]


def assert_as_in_tensorflow_2(case, found, replicas):
    expected = json.loads((ROOT / f"tests/fixtures/tf2_steps/{replicas}.json").read_text())[case]
    rounding = 2e-5 if "float32" in case else 5e-3
    assert (found["steps"], found["scale"]) == (expected["steps"], expected["scale"]), case
    assert found["history"].keys() == expected["history"].keys(), case
    for log, values in expected["history"].items():
        np.testing.assert_allclose(found["history"][log], values, rounding, rounding, err_msg=case)
    np.testing.assert_allclose(found["weights"], expected["weights"], 0, rounding, err_msg=case)


@pytest.mark.later_cases("slow")
@with_tensorflow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_same_source_gives_the_same_numbers(name, policy):
    assert_as_in_tensorflow_2(f"{name} {policy}", tf2_steps.results(name, TF2Model, policy), 1)


@with_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [pytest.param("float32", marks=pytest.mark.exhaustive), "mixed_float16"]
)
def test_on_two_replicas(policy):
    command = [sys.executable, ROOT / "tests/models/tf2_steps.py", "kerasx", "2", policy]
    results = json.loads(subprocess.check_output(command))
    assert len(results) == len(NAMES)
    for case, found in results.items():
        assert_as_in_tensorflow_2(case, found, 2)


def values_of(model):
    return [each.numpy().tobytes() for each in model.weights], model.history.history


@with_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan", "distiller"])
def test_it_resumes_within_an_epoch_through_overflows(name):
    def fit(*callbacks):
        restart()
        model, arguments = tf2_steps.made(name, TF2Model, "mixed_float16")
        model.fit(**{**arguments, "callbacks": [*arguments.get("callbacks", ()), *callbacks]})
        return model

    with pytest.raises(Crash):
        fit(ModelCheckpoint("run", save_freq=1), At(batch=8))
    # A second start from the first batch would crash again.
    assert values_of(fit(ModelCheckpoint("run", save_freq=1), At(batch=8))) == values_of(fit())


@keras.saving.register_keras_serializable("tests")
class Unscaled(TF2Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.body = keras.layers.SpectralNormalization(keras.layers.Dense(4), name="body")
        self.head = keras.layers.Dense(1, name="head", dtype="float32")

    def call(self, x):
        return self.head(self.body(x))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compiled_loss(y, self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        return {each.name: each.result() for each in self.metrics}


def regressor(**arguments):
    keras.utils.set_random_seed(0)
    (model := Unscaled()).compile(keras.optimizers.SGD(0.05, 0.5), "mse", **arguments)
    return model


@pytest.mark.later_cases("slow")
@with_tensorflow
@pytest.mark.parametrize("arguments", [{}, {"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_a_step_that_never_scales_learns_in_float16(arguments, mixed_float16):
    history = regressor(**arguments).fit(X, 2 * X[:, :1], 16, epochs=6, verbose=0).history
    assert history["loss"][-1] < 0.02 * history["loss"][0]


@pytest.mark.slow
@with_tensorflow
def test_it_freezes_and_goes_on_from_a_file():
    model = regressor()
    model.fit(X, Y, verbose=0)
    kerasx.freeze(model, "head")
    head, body = model.head.get_weights(), model.body.layer.bias.numpy()
    model.fit(X, Y, verbose=0)
    np.testing.assert_equal(model.head.get_weights(), head)
    assert (model.body.layer.bias.numpy() != body).all()
    kerasx.unfreeze(model, "head")
    model.fit(X, Y, verbose=0)
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    for each in (model, loaded):
        each.fit(X, Y, shuffle=False, verbose=0)
    assert values_of(loaded) == values_of(model)
    assert (model.head.get_weights()[0] != head[0]).all()


@with_tensorflow
@pytest.mark.filterwarnings("ignore::kerasx.KerasxWarning")
def test_it_recovers_from_a_bad_row():
    x, model = np.where(np.arange(len(X))[:, None] == 9, np.nan, X), regressor()
    model.fit(x, Y, 8, epochs=2, shuffle=False, callbacks=[RecoverOnNaN()], verbose=0)
    assert all(np.isfinite(each).all() for each in model.get_weights())


@keras.saving.register_keras_serializable("tests")
class Shift(keras.layers.Layer):
    def build(self, shape):
        with tf.init_scope():
            self.shift = tf.Variable(0.0)

    def call(self, x):
        return x + self.shift


@keras.saving.register_keras_serializable("tests")
class WithPlainVariables(TF2Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.terms = Shift(), {"a": [shared := tf.Variable(0.0)]}
        self.inner.unused = shared
        self.limited = tf.Variable(0.0, constraint=lambda each: tf.minimum(each, 0.125))

    def call(self, x):
        self.add_metric(x[:, 0] * 0 + 7, name="seven")
        return self.inner(x[:, :1] * 0) + self.terms["a"][0] + self.limited


@with_tensorflow
def test_plain_variables_are_trained_constrained_and_saved():
    (model := WithPlainVariables()).compile(keras.optimizers.SGD(0.25), "mse")
    assert model.fit(X[:4], np.ones(4), verbose=0).history["seven"] == [7]
    assert len(model.trainable_variables) == 3
    model.save("model.keras")
    for each in (model, keras.models.load_model("model.keras")):
        found = each.inner.shift, each.terms["a"][0], each.limited
        assert [float(value.numpy()) for value in found] == [0.5, 0.5, 0.125]


@with_tensorflow
def test_callbacks_know_which_way_a_log_improves_and_the_parts_weights_are_saved():
    model, arguments = tf2_steps.made("distiller", TF2Model)
    stops = [keras.callbacks.EarlyStopping(each) for each in ("student_loss", "own_accuracy")]
    name = "sparse_categorical_accuracy"
    save = ModelCheckpoint("best.weights.h5", name, save_best_only=True, save_weights_only=True)
    with pytest.warns(UserWarning, match="own_accuracy"):
        history = model.fit(**{**arguments, "callbacks": [*stops, save]}).history
    assert [each.mode for each in stops] == ["min", "max"]
    assert save.best == max(history[name]) > min(history[name])
    model.load_weights("best.weights.h5")


@with_tensorflow
def test_keras_3s_way_to_scale_is_refused(mixed_float16):
    with pytest.raises(TypeError, match="Use `get_scaled_loss`"):
        regressor().optimizer.scale_loss(tf.constant(1.0))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it works there")
def test_other_backends_are_refused():
    with pytest.raises(RuntimeError, match=f"KERAS_BACKEND=tensorflow.*{BACKEND}"):
        Unscaled()


def test_a_tape_in_a_step_model_names_the_way():
    class Taped(StepModel):
        def train_step(self, data):
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.mean_loss("mse", data[1], self.net(data[0]))
            gradients = tape.gradient(loss, self.trainable_variables)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))

    model = Taped()
    model.net = keras.layers.Dense(1)
    model.compile("sgd")
    with pytest.raises((TypeError, ValueError), match=r"GradientTape[\s\S]*TF2Model"):
        model.fit(X, Y, verbose=0)
