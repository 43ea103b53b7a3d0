"""Folders that Keras's own callback wrote."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.support import Scripted, X, Y, bits, files_under, linear, names_in, same_on_every_backend

WEIGHTS = "run/cp-{epoch:03d}.weights.h5"


def fit(model, kind, filepath, *others, epochs, initial_epoch=0, **arguments):
    save = kind(filepath, save_weights_only=filepath.endswith(".weights.h5"), **arguments)
    callbacks = [*others, save]
    arguments = {"shuffle": False, "verbose": 0, "initial_epoch": initial_epoch}
    return model.fit(X, Y, epochs=epochs, callbacks=callbacks, **arguments)


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("filepath", [WEIGHTS, "run/cp-{epoch:03d}.keras", "run/{epoch}.h5"])
def test_weights_optimizer_and_epoch_are_taken_over(filepath, capsys):
    fit(linear(), keras.callbacks.ModelCheckpoint, filepath, initial_epoch=998, epochs=1000)
    theirs = files_under("run")
    assert checkpoints.current_epoch(filepath) == checkpoints.current_epoch("run") == 1000
    assert [each.epoch for each in checkpoints.list_checkpoints(filepath)] == [999, 1000]

    resumed, whole = linear(1), linear()
    history = fit(resumed, ModelCheckpoint, filepath, epochs=1002, max_to_keep=1)
    whole.fit(X, Y, epochs=4, shuffle=False, verbose=0)
    assert history.epoch == [1000, 1001]
    assert bits(resumed) == bits(whole)
    assert theirs.items() <= files_under("run").items()
    line = capsys.readouterr().out
    assert "Not restored: random generators, data order, history, callbacks' state" in line


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self.compile(keras.optimizers.Adam(0.1), "mse")

    def call(self, x):
        return self.dense(x)


def test_an_unbuilt_model_with_a_scheduler():
    def run(kind, filepath, seed, epochs):
        keras.utils.set_random_seed(seed)
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        fit(model := Unbuilt(), kind, filepath, halve, epochs=epochs)
        return bits(model)

    run(keras.callbacks.ModelCheckpoint, WEIGHTS, 0, epochs=2)
    assert run(ModelCheckpoint, WEIGHTS, 1, epochs=3) == run(ModelCheckpoint, "whole", 0, epochs=3)


@same_on_every_backend
def test_the_best_is_read_from_the_names():
    filepath, scores = "run/{epoch}-{score:.1f}.keras", Scripted([0.5, 0.2, 0.3, 0.4, 0.1])
    best = {"monitor": "score", "mode": "min", "save_best_only": True}
    fit(linear(), keras.callbacks.ModelCheckpoint, filepath, scores, epochs=2, **best)
    fit(linear(), ModelCheckpoint, filepath, scores, epochs=3, **best)
    assert checkpoints.best("run").path.name == "2-0.2.keras"
    fit(linear(), ModelCheckpoint, filepath, scores, epochs=5, **best)
    assert names_in("run", "*.keras") == ["1-0.5.keras", "2-0.2.keras", "5-0.1.keras"]


@same_on_every_backend
def test_a_half_written_file_is_passed_over():
    fit(linear(), keras.callbacks.ModelCheckpoint, WEIGHTS, epochs=2)
    newest = Path("run/cp-002.weights.h5")
    newest.write_bytes(newest.read_bytes()[:3000])
    with pytest.warns(KerasxWarning, match="damaged.*cp-002"):
        assert fit(linear(), ModelCheckpoint, WEIGHTS, epochs=3).epoch == [1, 2]


@same_on_every_backend
def test_its_own_file_without_a_state_is_not_taken_over():
    fit(linear(), keras.callbacks.ModelCheckpoint, WEIGHTS, epochs=1)
    fit(linear(), ModelCheckpoint, WEIGHTS, epochs=2)
    shutil.rmtree(checkpoints.latest("run").path)
    assert checkpoints.current_epoch("run") == 1
    assert fit(linear(), ModelCheckpoint, WEIGHTS, epochs=3).epoch == [1, 2]


@same_on_every_backend
def test_refusals_change_nothing():
    fit(linear(), keras.callbacks.ModelCheckpoint, WEIGHTS, epochs=1)
    before = files_under("run")
    other = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.Dense(1)])
    other.compile("sgd", "mse")
    weights = other.get_weights()
    with pytest.raises(checkpoints.CheckpointError, match="doesn't fit"):
        fit(other, ModelCheckpoint, WEIGHTS, epochs=2)
    np.testing.assert_equal(other.get_weights(), weights)
    with pytest.raises(checkpoints.CheckpointError, match="already holds a run"):
        fit(linear(), ModelCheckpoint, WEIGHTS, epochs=2, resume=False)
    assert files_under("run") == before


@same_on_every_backend
def test_what_can_not_be_taken_over_is_said(capsys):
    fit(linear(), keras.callbacks.ModelCheckpoint, WEIGHTS, epochs=1)
    fit(linear(0, keras.optimizers.Adam()), ModelCheckpoint, WEIGHTS, epochs=2)
    assert "Not restored: the optimizer's state" in capsys.readouterr().out
    linear().save("run/best.keras")
    theirs = Path("run/best.keras").read_bytes()
    with pytest.warns(KerasxWarning, match="no epoch in its name"):
        fit(linear(), ModelCheckpoint, "run/best.keras", epochs=1)
    assert Path("run/best.keras.state/best.keras.before").read_bytes() == theirs
    with pytest.warns(KerasxWarning, match="has another `filepath`"):
        fit(linear(), ModelCheckpoint, "run/cp-{epoch}-{loss:.2f}.keras", epochs=1)


@pytest.mark.parametrize("append", [False, True])
@same_on_every_backend
def test_a_tracked_log_keeps_its_rows(append):
    log = keras.callbacks.CSVLogger("log.csv", append=append)
    fit(linear(), keras.callbacks.ModelCheckpoint, WEIGHTS, log, epochs=3)
    rows = Path("log.csv").read_bytes()
    Path("run/cp-003.weights.h5").unlink()
    log = keras.callbacks.CSVLogger("log.csv", append=append)
    fit(linear(), ModelCheckpoint, WEIGHTS, log, epochs=3, track=[log])
    assert Path("log.csv").read_bytes() == rows


@pytest.mark.parametrize(
    "name", ["resnet_50_epoch_{:02d}.keras", "2024-05-01_cp-{:03d}.h5", "m{:02d}-0.5.weights.h5"]
)
def test_the_epoch_is_the_number_that_varies(name):
    for epoch in (1, 2, 10):
        Path(name.format(epoch)).touch()
    assert [each.epoch for each in checkpoints.list_checkpoints(".")] == [1, 2, 10]
    Path("cp-01-07.keras").touch()
    with pytest.raises(checkpoints.CheckpointError, match="Which number"):
        checkpoints.list_checkpoints(".")


@pytest.mark.parametrize(
    ("name", "epoch"),
    [
        ("cp-005.weights.h5", 5),
        ("weights.12-0.31.keras", 12),
        ("7.keras", 7),
        ("resnet50_epoch3.h5", 3),
        ("resnet50.keras", None),
        ("model-0.95.keras", None),
    ],
)
@same_on_every_backend
def test_epochs_in_the_names_of_a_folder(name, epoch):
    Path(name).touch()
    assert [each.epoch for each in checkpoints.list_checkpoints(".")] == [epoch] * bool(epoch)


@same_on_every_backend
def test_a_folder_takes_over_the_files_of_keras_but_not_those_of_kerasx():
    fit(linear(), keras.callbacks.ModelCheckpoint, "theirs/cp-{epoch}.keras", epochs=1)
    assert fit(linear(), ModelCheckpoint, "theirs", epochs=2).epoch == [1]
    fit(linear(), ModelCheckpoint, WEIGHTS, epochs=1)
    assert fit(linear(), ModelCheckpoint, "run", epochs=2).epoch == [0, 1]
