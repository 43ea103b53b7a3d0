import keras
import numpy as np
import pytest

import kerasx
from kerasx._storage import _codec
from kerasx.callbacks import EvaluateEvery, ModelCheckpoint, TensorBoard
from tests.events import curves
from tests.support import VALIDATION, At, Crash, X, Y, batches, bits, classifier, linear, train


class AlwaysDropout(keras.layers.Dropout):
    def call(self, inputs, training=None):
        return super().call(inputs, training=True)


def restless(**arguments):
    """Draws random numbers in evaluation too."""
    network = classifier()
    model = keras.Sequential([keras.Input((4,)), AlwaysDropout(0.2), network])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **arguments)
    return model


@pytest.mark.slow
def test_training_is_the_same_to_the_bit():
    plain, watched = restless(steps_per_execution=2), restless(steps_per_execution=2)
    keras.utils.set_random_seed(1)
    history = plain.fit(batches(), epochs=2, verbose=0).history
    evaluate = EvaluateEvery(batches(seed=2), 3, at_start=True)
    keras.utils.set_random_seed(1)
    watched_history = watched.fit(batches(), epochs=2, callbacks=[evaluate], verbose=0).history
    assert bits(watched) == bits(plain)
    assert {name: watched_history[name] for name in history} == history
    assert [step for step, _ in evaluate.results] == [0, 4, 7, 9]
    assert watched_history["val_loss"] == [evaluate.results[n][1]["val_loss"] for n in (1, 3)]


def test_checkpoints_keep_the_best_of_the_evaluations_across_a_restart():
    # Far from the training data's, so that the best comes early, and within an epoch.
    data = (X, X @ linear().get_weights()[0] * 0.6 + 0.3)

    def run(*after):
        evaluate, feed = EvaluateEvery(data, 2, prefix="test_"), batches()
        best = ModelCheckpoint("best.keras", "test_loss", save_best_only=True, track=[feed])
        callbacks = [best, ModelCheckpoint("all", "test_loss"), TensorBoard("logs"), evaluate]
        linear().fit(feed, epochs=3, callbacks=[*callbacks, *after], verbose=0)
        return [(step, logs["test_loss"]) for step, logs in evaluate.results]

    with pytest.raises(Crash):
        run(At(batch=9))
    results = run()
    assert [step for step, _ in results] == list(range(2, 15, 2))
    assert curves("logs/validation")["evaluation_test_loss_vs_iterations"] == results
    step, loss = min(results, key=lambda result: result[1])
    assert step % 5 and step < 9
    assert kerasx.checkpoints.best("all").step == step
    assert keras.saving.load_model("best.keras").evaluate(*data, verbose=0) == loss


def test_validation_data_has_the_last_word_in_an_epoch():
    model, evaluate = linear(), EvaluateEvery((X, Y), 4)
    history = train(model, after=[evaluate], epochs=1, validation_data=VALIDATION).history
    assert history["val_loss"] == [model.evaluate(*VALIDATION, verbose=0)]


def test_frozen_and_quantized_weights_are_not_copied(monkeypatch):
    frozen, quantized = keras.layers.Dense(50, trainable=False), keras.layers.Dense(60)
    layers = [frozen, keras.layers.BatchNormalization(), quantized, keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    quantized.quantize("int8")
    model.compile("sgd", "mse")
    shapes, copy = set(), keras.ops.copy
    monkeypatch.setattr(keras.ops, "copy", lambda x: shapes.add(tuple(x.shape)) or copy(x))
    model.fit(X[:8], Y[:8], callbacks=[EvaluateEvery(VALIDATION, 1)], verbose=0)
    assert (50,) in shapes, "the moving statistics"
    assert not shapes & {(4, 50), (50, 60)}


def test_a_long_run_has_one_growing_array_as_its_state():
    results = [(step, {"val_loss": 1 / step, "val_gap": float("inf")}) for step in range(1, 2001)]
    evaluate, restarted = EvaluateEvery(VALIDATION, 1), EvaluateEvery(VALIDATION, 1)
    states = []
    for count in (1000, 2000):
        evaluate.load_state_dict({"results": results[:count]})  # As 0.1.0 saved them.
        arrays = {}
        node = _codec.encode(evaluate.state_dict(), "state", arrays)
        [(key, values)] = arrays.items()
        assert key.endswith(_codec.GROWS)
        states.append(values.tobytes())
    assert states[1].startswith(states[0]), "so the pieces that are written already stay"
    restarted.load_state_dict(_codec.decode(node, arrays))
    assert restarted.results == results


def test_bad_input():
    import tensorflow as tf

    endless = tf.data.Dataset.from_tensors(VALIDATION).repeat()
    for data, steps, message in [
        (VALIDATION, 0, "steps=0"),
        ("val.csv", 1, "`data` must be"),
        ((X, Y[:3]), 1, "`data` must be"),
        (iter([VALIDATION]), 1, "read only once"),
        (endless, 1, "`batches` must say"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            EvaluateEvery(data, steps)
    data = batches()
    for callbacks, message in [
        ([EvaluateEvery(VALIDATION, 1), EvaluateEvery(VALIDATION, 2)], "`prefix` of its own"),
        ([EvaluateEvery(data, 100)], "dataset of its own"),
    ]:
        model = linear()
        with pytest.raises(ValueError, match=message):
            model.fit(data, callbacks=callbacks, verbose=0)
        np.testing.assert_array_equal(model.get_weights()[0], linear().get_weights()[0])
