import tracemalloc

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import AverageWeights, ModelCheckpoint
from kerasx.models import Supervised
from tests.cloud.runs import mostly_frozen, run, size_of
from tests.rates.models import assert_close
from tests.support import (
    BACKEND,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    batches,
    bits,
    classifier,
    linear,
    outcome,
    restart,
    train,
)


class Notes(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        seen = []
        self.seen = lambda: seen

    def on_epoch_end(self, epoch, logs=None):
        self.seen().append(self.model.get_weights())


def expected_from(snapshots, x):
    """`classifier` has a Dense layer, and then batch normalization with its four weights."""
    mean = [np.mean(each, axis=0) for each in zip(*snapshots, strict=True)]
    features = x @ mean[0] + mean[1]
    mean[4:6] = features.mean(axis=0), features.var(axis=0)
    return mean


def wrapped():
    (model := Supervised(classifier())).compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("make", "fed", "data", "rows"),
    [
        (
            classifier,
            lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.2},
            None,
            X[:29],
        ),
        (wrapped, lambda: {"x": batches()}, None, X),
        (classifier, lambda: {"x": X, "y": Y}, VALIDATION, VALIDATION[0]),
    ],
)
def test_it_ends_with_the_mean_and_its_statistics(make, fed, data, rows):
    model, notes = make(), Notes()
    model.fit(**fed(), epochs=4, verbose=0, callbacks=[notes, AverageWeights(1, data)])
    assert_close(model.get_weights(), expected_from(notes.seen()[1:], rows))
    assert next(n for n in model._flatten_layers() if hasattr(n, "momentum")).momentum == 0.99


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("stop", [7, 15])
def test_it_resumes_in_mixed_precision_also_after_the_last_save(mixed_float16, stop):
    def script(folder, *others):
        restart()
        train(model := classifier(), folder, before=[AverageWeights(0)], after=others)
        return outcome(model)

    with pytest.raises(Crash):
        script("parts", At(batch=7) if stop == 7 else At(epoch=3))
    assert script("parts") == script("whole")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_start_that_is_put_off_drops_the_mean_so_far():
    def script(folder, start_epoch, *others):
        train(model := linear(), folder, before=[AverageWeights(start_epoch)], after=others)
        return outcome(model)

    with pytest.raises(Crash):
        script("parts", 0, At(epoch=1))
    assert script("parts", 1) == script("whole", 1)


def test_a_shared_layer_has_the_statistics_of_all_its_calls():
    norm, inputs = keras.layers.BatchNormalization(), [keras.Input((4,)), keras.Input((4,))]
    (model := keras.Model(inputs, norm(inputs[0]) - norm(inputs[1]))).compile("sgd", "mse")
    model.fit([X, X + 10], X, verbose=0, callbacks=[AverageWeights(0)])
    both = np.r_[X, X + 10]
    assert_close(norm.get_weights()[2:], [both.mean(axis=0), both.var(axis=0)], 1e-3)


def test_what_would_go_wrong_silently_is_named():
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    with pytest.raises(ValueError, match="each set the final weights"):
        linear().fit(X, Y, callbacks=[AverageWeights(0), stop])
    with pytest.warns(KerasxWarning, match="nothing was averaged.*start_epoch=1"):
        linear().fit(X, Y, verbose=0, callbacks=[AverageWeights(1)])
    with pytest.raises(ValueError, match="`data` must be"):
        AverageWeights(0, "data.csv")


def test_the_mean_of_checkpoints():
    notes = Notes()
    train(trained := classifier(), after=[notes], saving={"max_to_keep": 3})
    model = classifier(1)
    slots = bits(model)[len(model.variables) :]
    assert [each.epoch for each in checkpoints.average(model, "run", X, batch_size=10)] == [1, 2, 3]
    assert_close(model.get_weights(), expected_from(notes.seen(), X))
    seeds = [keras.ops.convert_to_numpy(n.layers[2].seed_generator.state) for n in (model, trained)]
    np.testing.assert_array_equal(*seeds)
    assert bits(model)[len(model.variables) :] == slots
    with pytest.warns(KerasxWarning, match="Pass `data`"):
        checkpoints.average(model, checkpoints.list_checkpoints("run")[:1])
    np.testing.assert_equal(model.get_weights(), notes.seen()[0])
    before = bits(model)
    with pytest.raises(checkpoints.CheckpointError, match="no checkpoint at 'typo'"):
        checkpoints.average(model, ["run", "typo"])
    assert bits(model) == before


def test_integers_are_not_averaged_and_constants_stay_exact():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, trainable=False)])
    model.add(head := keras.layers.Dense(1))
    head._tracker.unlock()
    count = head.add_weight((), "zeros", "int32", trainable=False)
    model.compile("sgd", "mse", run_eagerly=BACKEND == "tensorflow")
    frozen = model.layers[0].get_weights()
    bump = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: count.assign_add(5))
    model.fit(
        X, Y, epochs=3, verbose=0, callbacks=[bump, AverageWeights(0), ModelCheckpoint("run")]
    )
    checkpoints.average(model, "run")
    assert count.numpy() == 15
    np.testing.assert_equal(model.layers[0].get_weights(), frozen)


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_checkpoints():
    run("run", None, model=(model := mostly_frozen()), epochs=8, max_to_keep=8)
    tracemalloc.start()
    checkpoints.average(model, "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Beside the mean, one variable at a time is copied, and each is about half of this model.
    # TensorFlow may hold on to the arrays last assigned, and then those are traced as well.
    assert peak < (3.3 if BACKEND == "tensorflow" else 2.6) * size_of(model)
