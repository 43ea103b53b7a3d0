import keras
import numpy as np
import pytest
from keras import ops

import kerasx
from kerasx import explain_nan
from tests.recovery.models import X, Y, line, regressor, spoiled, two_updates, values
from tests.support import outcome


def functional(*steps, loss="mse", **compile_arguments):
    keras.utils.set_random_seed(0)
    outputs = inputs = keras.Input((4,))
    for step in steps:
        outputs = step(outputs)
    model = keras.Model(inputs, outputs)
    model.compile("sgd", loss, **compile_arguments)
    return model


def dense(**arguments):
    return keras.layers.Dense(1, **arguments)


def logarithm(y, predicted):
    return ops.log(-ops.abs(predicted))


class Adds(keras.Layer):
    def call(self, inputs):
        self.add_loss(ops.mean(inputs) / 0)
        return inputs


class Block(keras.Layer):
    def __init__(self, mask, **arguments):
        super().__init__(**arguments)
        self.mask, self.inner = mask, keras.layers.Softmax(name="inner")

    def call(self, inputs):
        return self.inner(inputs + ops.convert_to_tensor([self.mask, 0, 0, 0]))


def nested():
    inner = [keras.layers.Dense(2), keras.layers.Activation(ops.log, name="log")]
    return functional(Block(-np.inf), keras.Sequential(inner, name="tower"), dense())


def broken_kernel():
    model = functional(dense(name="one"), dense(name="two"))
    model.layers[2].kernel.assign([[np.nan]])
    return model


CAUSES = {
    "the output of layer tower/log has nan": nested,
    "the output of layer two has nan, as its kernel isn't finite": broken_kernel,
    "layer block computes nan before it calls block/inner": lambda: functional(
        Block(np.nan, name="block"), dense()
    ),
    "the output of operation log": lambda: functional(ops.log, dense()),
    "the loss that layer adds adds is": lambda: functional(dense(), Adds(name="adds")),
    "the regularizer of one/kernel is nan": lambda: functional(
        dense(name="one", kernel_regularizer=lambda w: ops.sum(logarithm(None, w)))
    ),
    "the loss term 'logarithm' is nan": lambda: functional(
        dense(), loss=kerasx.losses.Combined(["mse", logarithm])
    ),
    "the loss term 'b_loss' is nan": lambda: functional(
        lambda z: [dense(name="a")(z), dense(name="b")(z)], loss=["mse", logarithm]
    ),
    "the loss 'logarithm' is nan": lambda: functional(dense(), loss=logarithm),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_first_layer_or_term_that_is_not_finite_is_named(cause):
    model = CAUSES[cause]()
    report = explain_nan(model, X, [Y] * 2 if len(model.outputs) == 2 else Y)
    assert report.cause.startswith(cause) and not report.rows
    assert str(report) == f"In batch 0, {report.cause}."


def test_the_part_of_the_data_and_its_rows_are_named():
    inputs = {name: keras.Input((4,), name=name) for name in ("a", "b")}
    model = keras.Model(inputs, dense()(inputs["a"] + inputs["b"]))
    model.compile("sgd", "mse")
    report = explain_nan(model, {"a": X, "b": spoiled(X, 35, 47, value=np.inf)}, Y)
    assert str(report) == "In batch 1, the input 'b' isn't finite in rows 35, 47 of the arrays."
    assert report.rows == {"input 'b'": [35, 47]}
    data = kerasx.data.Batches(X, Y, spoiled(np.ones(48), 21), batch_size=8, shuffle=False)
    report = explain_nan(line(), data)
    assert str(report) == "In batch 2, the sample weight isn't finite in row 5 of the batch."
    assert explain_nan(line(), data, batches=2).cause is None


def test_labels_that_the_loss_masks_are_not_blamed_for_a_layer():
    def masked(y, predicted):
        return ops.square(ops.where(ops.isnan(y), 0, y) - predicted)

    model = functional(keras.layers.Activation(ops.log, name="log"), dense(), loss=masked)
    assert explain_nan(model, X, spoiled(Y, 3)).cause == "the output of layer log has nan"
    cause = explain_nan(model, np.abs(X), spoiled(Y, 3)).cause
    assert cause == "the label isn't finite in row 3 of the arrays, but that does the step no harm"
    model = functional(dense(), loss=masked)
    assert explain_nan(model, spoiled(X, 5), spoiled(Y, 3, 40)).rows == {"input": [5]}


def test_a_class_of_nan_is_named():
    model = functional(keras.layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy")
    assert explain_nan(model, X, spoiled(np.zeros(48), 7)).rows == {"label": [7]}


def test_a_step_without_labels_gets_the_data_as_from_fit():
    class Reconstructs(kerasx.models.StepModel):
        def __init__(self):
            super().__init__()
            self.layer = keras.layers.Dense(4)

        def train_step(self, x):
            return self.minimize(lambda: ops.mean((self.layer(x) - x) ** 2))

    class Plain(keras.Sequential):
        def train_step(self, *arguments):
            *state, x = arguments
            return super().train_step(*state, (x, x[:, :1]))

    for model in (Reconstructs(), Plain([keras.Input((4,)), dense()])):
        model.compile("sgd", None if isinstance(model, Reconstructs) else "mse")
        assert explain_nan(model, spoiled(X, 7)).rows == {"input": [7]}


def test_a_model_that_is_not_compiled_has_its_layers_checked():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Activation(ops.log, name="log")])
    assert explain_nan(model, X).cause == "the output of layer log has nan"
    assert str(explain_nan(model, np.abs(X))) == "All is finite."


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("make", [regressor, two_updates])
def test_it_changes_nothing(make):
    results = []
    for is_explained in (False, True):
        model = make()
        for _ in range(2):
            before = values(model)
            assert not is_explained or explain_nan(model, X, spoiled(Y, 40)).rows
            assert all(map(np.array_equal, before, values(model)))
            model.fit(X, Y, verbose=0)
        results.append(outcome(model))
    assert results[0] == results[1]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="`model` must be a Keras model"):
        explain_nan("model", X)
    with pytest.raises(ValueError, match="`y` and `sample_weight` must be None"):
        explain_nan(line(), kerasx.data.Batches(X, Y), Y)
