import keras
import numpy as np
import pytest
from keras import ops

from kerasx.models import StepModel
from tests.support import BACKEND, At, Crash, X, outcome, train, with_gradients

JIT = BACKEND != "torch"


def test_structures_and_second_derivatives_are_the_backends_own():
    def function(parts):
        return {"waves": ops.sin(parts["a"]) * parts["b"][0], "cubes": parts["a"] ** 3}

    model, inputs = StepModel(), {"a": X[:5], "b": (X[5:10, :1], X[10:12])}
    found = model.input_gradients(function, inputs)
    _, *expected = with_gradients(
        lambda a, b: sum(function({"a": a, "b": [b]}).values()), X[:5], X[5:10, :1]
    )
    assert isinstance(found["b"], tuple)
    for actual, wanted in zip(keras.tree.flatten(found), [*expected, 0 * X[10:12]], strict=True):
        np.testing.assert_allclose(ops.convert_to_numpy(actual), wanted, atol=1e-5)

    def derivative(function):
        return lambda x: model.input_gradients(function, x)

    def in_place(x):
        x *= 3
        return x

    point = ops.convert_to_tensor(X)
    for function, wanted in [
        (derivative(derivative(ops.sin)), -np.sin(X)),
        (derivative(derivative(lambda x: 3 * x)), 0),
        (derivative(lambda x: x * point), X),
        (derivative(in_place), 3),
    ]:
        np.testing.assert_allclose(ops.convert_to_numpy(function(point)), wanted, atol=1e-5)
    with pytest.raises(TypeError, match=r"`inputs` must be tensors of floats.*int32"):
        model.input_gradients(ops.sin, np.arange(3, dtype="int32"))


def test_masks_are_kept_and_a_saturated_float16_network_gives_no_nan():
    model = StepModel()
    words = keras.layers.Embedding(9, 1, mask_zero=True)(np.array([[1, 2, 0, 0]]))
    slopes = model.input_gradients(keras.layers.GlobalAveragePooling1D(), words)
    assert ops.convert_to_numpy(slopes).ravel().tolist() == [0.5, 0.5, 0, 0]
    saturated = model.input_gradients(
        lambda x: 5 * ops.tanh(ops.cast(9 * x, "float16")), np.ones(1, "float32")
    )
    assert ops.convert_to_numpy(saturated).tolist() == [0]
    with pytest.raises(TypeError, match=r"`function` must return tensors.*NoneType"):
        model.input_gradients(lambda x: None, X)


class Penalized(StepModel):
    def __init__(self, *layers, strength=1.0):
        super().__init__()
        self.critic, self.strength = keras.Sequential([keras.Input((4,)), *layers]), strength

    def penalty(self, x):
        slopes = self.input_gradients(lambda x: self.critic(x, training=True), x)
        return {"penalty": ops.mean(ops.sum(ops.square(self.strength * slopes), axis=1))}

    def train_step(self, data):
        return self.minimize(lambda: self.penalty(data[0] if isinstance(data, tuple) else data))

    def test_step(self, data):
        return self.evaluate_loss(lambda: self.penalty(data))


@pytest.mark.parametrize(("policy", "size"), [("float32", 1.0), ("mixed_float16", 1e-4)])
def test_a_penalty_trains_the_weights_and_does_not_underflow(policy, size):
    """In float16 the slopes are near 1e-8, which that type can't hold."""
    options = {"use_bias": False, "dtype": policy}
    model = Penalized(
        keras.layers.Dense(3, "tanh", **options),
        keras.layers.Dense(1, **options),
        strength=size**-2,
    )
    first, second = X[:4, :3] * size, X[4:7, :1] * size
    model.set_weights([first, second])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(size**2), 1.0)
    model.compile(optimizer, jit_compile=JIT)

    def penalty(first, second):
        slopes = (1 - ops.tanh(ops.matmul(X, first)) ** 2) * second[:, 0] @ ops.transpose(first)
        return ops.mean(ops.sum(ops.square(slopes / size**2), axis=1))

    value, *gradients = with_gradients(penalty, first, second)
    assert model.test_on_batch(X, return_dict=True)["loss"] == pytest.approx(value, rel=5e-3)
    model.train_on_batch(X)
    for old, new, gradient in zip([first, second], model.get_weights(), gradients, strict=True):
        atol = np.abs(gradient).max() * (1e-5 if size == 1 else 2e-2)
        np.testing.assert_allclose((old - new) / size**2, gradient, atol=atol)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_what_the_function_assigns_and_adds_is_kept_also_across_a_kill():
    def build(*last, folder="run"):
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(3, "tanh", activity_regularizer=keras.regularizers.L2(1.0))
        model = Penalized(
            dense,
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(1),
        )
        model.compile("sgd", jit_compile=JIT)
        train(model, folder, after=last, saving={"save_freq": 1}, epochs=1)
        return model

    with pytest.raises(Crash):
        build(At(batch=3))
    model = build()
    assert outcome(model) == outcome(build(folder="whole"))
    assert model.history.history["loss"][0] > model.history.history["penalty"][0] + 0.1
    assert model.critic.layers[1].moving_mean.numpy().all()
    assert model.critic.layers[2].seed_generator.state.numpy()[1] == 5 or BACKEND == "torch"


def test_outside_the_loss_the_gradients_are_constants():
    class Attacked(StepModel):
        def __init__(self):
            super().__init__()
            self.slope = self.add_weight((), keras.initializers.Constant(3.0))

        def train_step(self, x):
            moved = x + self.input_gradients(lambda x: x * self.slope, x)
            return self.minimize(lambda: ops.mean(moved * self.slope))

    model = Attacked()
    model.compile(keras.optimizers.SGD(1.0))
    model.train_on_batch(np.ones((2, 1), "float32"))
    assert model.slope.numpy() == 3 - (1 + 3)
