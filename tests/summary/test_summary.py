import io

import keras
import numpy as np
import PIL.Image
import pytest
from keras import ops

from kerasx import KerasxWarning, summary
from kerasx.callbacks import EvaluateEvery, TensorBoard
from kerasx.models import StepModel
from tests.events import curves, steps, with_executions
from tests.support import BACKEND, At, Crash, only_on

# Batch n is all n, so a summary of a batch tells which one it came from.
ROWS = np.repeat(np.arange(1, 8, dtype="float32"), 2)[:, None]
XLA = [False, True] if BACKEND == "tensorflow" else ["auto"]


class Spy(keras.Layer):
    def __init__(self, report):
        super().__init__()
        self.report = report

    def call(self, inputs):
        self.report(inputs)
        return inputs

    def get_config(self):
        return {}


def spied(report, **compile_arguments):
    model = keras.Sequential([keras.Input((1,)), Spy(report), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.001), "mse", **compile_arguments)
    return model


def fit(model, *callbacks, **arguments):
    model.fit(ROWS, ROWS, 2, shuffle=False, verbose=0, callbacks=list(callbacks), **arguments)


def mean(inputs):
    summary.scalar("mean", ops.mean(inputs))


def native_mean(inputs):
    import tensorflow as tf

    tf.summary.scalar("mean", ops.mean(inputs))


def means(folder="logs/train"):
    [found] = (points for tag, points in curves(folder).items() if tag.endswith("mean"))
    return found


@pytest.mark.parametrize(
    ("report", "jit_compile"),
    [
        *((mean, each) for each in XLA),
        pytest.param(native_mean, False, marks=only_on("tensorflow", "torch")),
    ],
)
def test_a_layer_writes_at_the_true_step_over_several_fits(report, jit_compile):
    model = spied(report, jit_compile=jit_compile)
    fit(model)  # Traced while nobody listens, and off the clock.
    for _ in range(2):
        fit(model, TensorBoard("logs", update_freq=3), validation_data=(ROWS[4:], ROWS[4:]))
    fit(model)
    assert means() == [(3, 3), (6, 6), (9, 2), (12, 5)]
    assert means("logs/validation") == [(7, 3), (14, 3)]


@pytest.mark.parametrize(
    ("report", "jit_compile"),
    [(mean, XLA[-1]), pytest.param(native_mean, False, marks=only_on("tensorflow"))],
)
@with_executions
def test_an_execution_writes_one_value_at_its_last_step(report, jit_compile):
    model = spied(report, jit_compile=jit_compile, steps_per_execution=3)
    fit(model, TensorBoard("logs", update_freq=2), epochs=2)
    assert means() == [(3, 3), (6, 6), (10, 3), (13, 6), (14, 7)]
    assert steps("batch_loss") == [3, 6, 10, 13, 14]


@pytest.mark.parametrize("jit_compile", XLA)
def test_histograms_and_images_from_within_a_gradient(jit_compile):
    class Model(StepModel):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)
            self.dense.build((None, 1))

        def train_step(self, data):
            def loss():
                summary.histogram("rows", ops.concatenate([data[0], data[0] / 0]), buckets=4)
                summary.image("strip", ops.tile(data[0][:, None, None] / 14, (1, 2, 3, 1)), 1)
                summary.scalar("constant", 0.5)
                summary.scalar("bias", self.dense.bias)
                return ops.mean(ops.square(self.dense(data[0])))

            return self.minimize(loss)

    model = Model()
    model.compile("sgd", jit_compile=jit_compile)
    fit(model, TensorBoard("logs"))
    found = curves()
    [(step, buckets)] = found["rows"]
    assert (step, len(buckets), buckets[-1]) == (7, 4, [7, 7, 2])
    [(_, [width, height, png])] = found["strip"]
    assert (width, height) == (b"3", b"2")
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(png)), np.full((2, 3), 127))
    assert (found["constant"], steps("bias")) == ([(7, 0.5)], [7])


def test_callbacks_write_wherever_they_are_listed():
    import tensorflow as tf

    def writer(name):
        return keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: summary.scalar(f"{name} begin", 1),
            on_train_batch_end=lambda batch, logs: summary.scalar(name, batch),
            on_epoch_end=lambda epoch, logs: tf.summary.scalar(f"{name} native", 2),
            on_train_end=lambda logs: summary.scalar(f"{name} end", 3),
        )

    model = spied(lambda inputs: None)
    fit(model, writer("first"), TensorBoard("logs", update_freq=100), writer("last"))
    summary.scalar("nobody listens", 1)
    tf.summary.scalar("nobody listens", 1, step=0)
    found = curves()
    for name in ("first", "last"):
        assert found[name] == [(batch + 1, batch) for batch in range(7)]
        assert (found[f"{name} native"], found[f"{name} end"]) == ([(7, 2)], [(7, 3)])
    assert found["last begin"] == found["first begin"] == [(0, 1)]
    assert "nobody listens" not in found


def test_a_fit_that_raised_gets_nothing_from_the_next():
    with pytest.raises(Crash):
        fit(spied(mean), TensorBoard("old", update_freq=1), At(batch=1))
    fit(spied(mean), TensorBoard("logs"), At(lambda: summary.scalar("new", 1), batch=1))
    assert "new" in curves() and "new" not in curves("old/train")
    assert means("old/train") == [(1, 1)]


@only_on("tensorflow", "jax")
def test_a_step_without_summaries_is_traced_once():
    traces = []
    model = spied(traces.append)
    fit(model)
    usual = len(traces)
    traces.clear()
    model = spied(traces.append)
    for frequency in (1, 2):
        fit(model, TensorBoard("logs", update_freq=frequency))
    assert len(traces) == usual


@only_on("tensorflow")
def test_what_xla_cannot_write_is_said_once():
    def both(inputs):
        native_mean(inputs)
        ops.cond(ops.mean(inputs) > 0, lambda: mean(inputs) or 1, lambda: 0)

    with pytest.warns(KerasxWarning) as warnings:
        fit(spied(both, jit_compile=True), TensorBoard("logs", update_freq=2))
    native, branch = (str(each.message) for each in warnings if each.category is KerasxWarning)
    assert "`tf.summary` writes nothing under XLA" in native
    assert "'mean' is not written" in branch
    assert steps("batch_loss") == [2, 4, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summary.scalar("a", [1, 2]), r"one number. Received: shape \(2,\)"),
        (lambda: summary.scalar(1.0, "a"), "name=1.0"),
        (lambda: summary.scalar("a", "b"), "of numbers"),
        (lambda: summary.histogram("a", [1], buckets=0), "buckets=0"),
        (lambda: summary.image("a", np.zeros((2, 8, 8))), r"Received: shape \(2, 8, 8\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@only_on("jax")
def test_a_jit_within_the_step():
    import jax

    fit(spied(jax.jit(mean)), TensorBoard("logs", update_freq=3))
    assert means() == [(3, 3), (6, 6)]


def test_evaluations_and_fits_within_a_fit():
    model, board = spied(mean), TensorBoard("logs")

    def nested():
        model.evaluate(ROWS[2:], ROWS[2:], 2, verbose=0, callbacks=[board])
        fit(spied(mean), TensorBoard("inner"))
        summary.scalar("after", 1)

    test = EvaluateEvery((ROWS[4:], ROWS[4:]), 7, prefix="test_", batch_size=2)
    fit(model, board, test, At(nested, epoch=1), epochs=2)
    assert steps("after") == [7] and "after" not in curves("inner/train")
    found = curves("logs/validation")
    assert (found["mean"], found["test_mean"]) == ([(7, 2)], [(7, 3), (14, 3)])
