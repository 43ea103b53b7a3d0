"""Keras's files where a log is missing, a name is unusual, or the file system is."""

import errno
import os
import stat
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.support import (
    VALIDATION,
    Scripted,
    X,
    Y,
    linear,
    names_in,
    restart,
    same_on_every_backend,
    train,
)

SOMETIMES = {"validation_data": VALIDATION, "validation_freq": 2}


def assert_holds(path, weights):
    (model := linear(1)).load_weights(path)
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("name", ["best.keras", "{val_loss:.2f}.keras"])
def test_an_epoch_without_validation_never_replaces_the_best(name):
    (stock := linear()).fit(X, Y, epochs=2, verbose=0)
    for epochs in (3, 5):
        restart()
        # The model overfits, so its first validation stays the best.
        save = ModelCheckpoint(f"run/{name}", save_best_only=True)
        history = linear().fit(X, Y, epochs=epochs, callbacks=[save], verbose=0, **SOMETIMES)
    file = name.format(val_loss=history.history["val_loss"][0])
    assert names_in("run", "*.keras") == [file]
    assert_holds(f"run/{file}", stock.get_weights())
    assert (checkpoints.best("run").epoch, checkpoints.latest("run").epoch) == (2, 5)


@same_on_every_backend
def test_a_save_without_the_monitored_value_keeps_a_file_that_a_threshold_stands_for():
    Path("best.keras").write_text("an earlier best")
    saving = {"save_best_only": True, "initial_value_threshold": 0.1}
    with pytest.warns(KerasxWarning, match="no epoch in its name|only with a scalar val_loss"):
        train(linear(), "best.keras", saving=saving, epochs=1)
    assert Path("best.keras").read_text() == "an earlier best"


@same_on_every_backend
def test_a_placeholder_that_an_epoch_lacks_reads_nan():
    history = train(linear(), "run/{epoch}-{val_loss:.1f}.keras", epochs=2, **SOMETIMES)
    second = f"2-{history.history['val_loss'][0]:.1f}.keras"
    assert names_in("run", "*.keras") == ["1-nan.keras", second]
    with pytest.warns(KerasxWarning, match=r"placeholder \{los\}.* not among \['epoch', 'loss'\]"):
        train(linear(), "typo/{los:d}.keras", epochs=1)


@pytest.mark.parametrize("key", ["eval/iou", "iou@0.5", "f1[cat]", "top 5"])
@same_on_every_backend
def test_any_log_key_is_a_placeholder(key):
    filepath = f"run/{{epoch}}-{{{key}:.2f}}.keras"
    for epochs in (1, 2):
        train(linear(), filepath, before=[Scripted([0.5, 0.25], key)], epochs=epochs)
    assert names_in("run", "*.keras") == ["1-0.50.keras", "2-0.25.keras"]
    assert checkpoints.current_epoch(filepath) == checkpoints.current_epoch("run") == 2


def test_a_whole_model_under_a_name_for_weights_opens_in_both_ways():
    (model := linear()).compile("adam", keras.losses.MeanSquaredError())
    train(model, "m.weights.h5", epochs=1)
    (fresh := keras.models.clone_model(model)).load_weights("m.weights.h5")
    for each in (fresh, keras.models.load_model("m.weights.h5")):
        np.testing.assert_equal(each.get_weights(), model.get_weights())


@same_on_every_backend
def test_a_link_stays_and_its_target_is_written():
    Path("elsewhere").mkdir()
    Path("m.keras").symlink_to("elsewhere/blob")
    for _ in range(2):
        restart()
        model = linear()
        for optimizer in ("sgd", "adam"):
            model.compile(optimizer, "mse")
            model.fit(X, Y, callbacks=[ModelCheckpoint("m.keras")], verbose=0)
            (loaded := keras.models.clone_model(model)).load_weights("m.keras")
            np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert Path("m.keras").is_symlink()
    assert names_in("elsewhere") == ["blob"]


@same_on_every_backend
def test_a_mount_that_refuses_permissions_links_and_syncing_folders(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, "Operation not permitted")

    fsync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: (refuse if stat.S_ISDIR(os.fstat(file).st_mode) else fsync)(file)
    )
    for name in ("chmod", "link", "utime"):
        monkeypatch.setattr(os, name, refuse)
    train(linear(), "run/m.keras", epochs=2)
    train(model := linear(), "run/m.keras", epochs=3)
    assert_holds("run/m.keras", model.get_weights())
    assert checkpoints.current_epoch("run") == 3


class Inverse(keras.layers.Layer):
    """Computes with a value that it derives from its weight."""

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones", trainable=False)
        self.inverse = 1.0

    def save_own_variables(self, store):
        store["0"], store["version"] = self.scale, 2

    def load_own_variables(self, store):
        assert store["version"][()] == 2
        self.scale.assign(store["0"][()])
        self.inverse = 1 / float(self.scale.numpy())

    def call(self, x):
        return x * self.inverse


def test_what_was_derived_from_the_weights_is_renewed_by_restore():
    def build(data):
        (normalize := keras.layers.Normalization()).adapt(data)
        model = keras.Sequential([keras.Input((4,)), normalize, Inverse(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    trained, used = build(X * 3 + 2), build(X)
    trained.layers[1].load_own_variables({"0": np.float32(4), "version": np.int32(2)})
    train(trained, epochs=1)
    before = used.predict(X, verbose=0), used.evaluate(X, Y, verbose=0)
    checkpoints.restore(used, "run")
    np.testing.assert_array_equal(used.predict(X, verbose=0), trained.predict(X, verbose=0))
    assert used.evaluate(X, Y, verbose=0) == trained.evaluate(X, Y, verbose=0) != before[1]
