"""Keras's files of large models, which are written from a copy while training goes on."""

import json
import sys
import threading
import time
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from kerasx import _keras
from kerasx._resume import _keras_file
from kerasx.callbacks import ModelCheckpoint
from tests.drop_in.scripts import files_in
from tests.support import VALIDATION, At, X, Y, bits, classifier, linear, only_on, stop_at


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(_keras_file, "_LARGE_MODEL", 0)


@keras.saving.register_keras_serializable("tests")
class Noted(keras.layers.Layer):
    def call(self, x):
        return x

    def save_assets(self, folder):
        Path(folder, "note.txt").write_text("é")

    def save_own_variables(self, store):
        store["count"] = np.arange(3)

    def load_own_variables(self, store):
        assert list(store["count"]) == [0, 1, 2]


def unusual():
    keras.utils.set_random_seed(0)
    shared = keras.layers.Dense(4, dtype="bfloat16", name="shared")
    adapted = keras.layers.Dense(3, lora_rank=2, name="adapted")
    inputs = keras.Input((4,), name="x")
    model = keras.Model(inputs, adapted(Noted(name="noted")(shared(shared(inputs)))), name="m")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(use_ema=True))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def layout_of(file):
    with h5py.File(file) as weights:
        found = {}
        weights.visititems(lambda name, each: found.update({name: sorted(each.attrs)}))
        return found


class Shrink(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([each / 2 for each in self.model.get_weights()])


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize(
    ("make", "suffix", "frequency", "later"),
    [
        (classifier, ".keras", 1, list),
        (classifier, ".weights.h5", "epoch", list),
        (classifier, ".weights.h5", "epoch", lambda: [Shrink()]),
        (unusual, ".keras", "epoch", list),
        (unusual, ".weights.h5", "epoch", list),
    ],
)
def test_they_are_keras_s(make, suffix, frequency, later):
    only = {"save_weights_only": suffix != ".keras", "save_freq": frequency}
    stock = keras.callbacks.ModelCheckpoint(f"stock/{{epoch}}{suffix}", **only)
    # Neither file may show what a later callback does.
    halve = keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9)
    callbacks = [stock, ModelCheckpoint(f"ours/{{epoch}}{suffix}", **only), halve, *later()]
    make().fit(X, Y, 40, epochs=3, verbose=0, callbacks=callbacks)
    assert len(files_in(Path("ours"))) == 3 and files_in(Path("ours")) == files_in(Path("stock"))
    if suffix != ".keras":
        assert layout_of(f"ours/3{suffix}") == layout_of(f"stock/3{suffix}")
        return
    ours, stock = (zipfile.ZipFile(f"{folder}/3.keras") for folder in ("ours", "stock"))
    assert sorted(ours.namelist()) == sorted(stock.namelist())
    assert json.loads(ours.read("config.json")) == json.loads(stock.read("config.json"))
    assert (
        bits(keras.models.load_model(ours.filename))[-9:]
        == (bits(keras.models.load_model(stock.filename))[-9:])
    )


def test_a_stop_within_an_epoch_leaves_the_weights_from_before_the_averages():
    stock = keras.callbacks.ModelCheckpoint("stock/m.keras")
    model = linear(optimizer=keras.optimizers.SGD(use_ema=True))
    model.fit(X, Y, 8, verbose=0, callbacks=[stock, ModelCheckpoint("ours/m.keras"), stop_at(2)])
    assert files_in(Path("ours")) == files_in(Path("stock"))


@only_on("torch")
def test_an_operator_on_a_weight_comes_after_the_copy():
    data = (model := linear()).weights[0].value.data

    def halve(epoch, logs):
        nonlocal data
        data *= 0.5

    later = keras.callbacks.LambdaCallback(on_epoch_end=halve)
    model.fit(X, Y, verbose=0, callbacks=[ModelCheckpoint("m.keras"), later])
    saved = keras.models.load_model("m.keras").get_weights()[0]
    np.testing.assert_array_equal(saved, 2 * model.get_weights()[0])


@pytest.fixture
def slow_writes(monkeypatch):
    """A write waits until the event is set, or for its `patience`."""
    write, may_write = _keras.SavedModelParts.write, threading.Event()
    may_write.patience = 0.1

    def slow_write(*arguments):
        may_write.was_set = may_write.wait(may_write.patience)
        write(*arguments)

    monkeypatch.setattr(_keras.SavedModelParts, "write", slow_write)
    return may_write


@pytest.mark.parametrize("is_profiled", [False, True])
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_begin", "on_train_end"])
def test_a_callback_finds_the_file_current(slow_writes, hook, is_profiled):
    model, kernels = linear(), []

    def read(*arguments):
        if arguments[0] != 0 or hook == "on_epoch_end":
            with h5py.File("m.weights.h5") as file:
                kernels.append((file["layers/dense/vars/0"][()], model.get_weights()[0]))

    save = ModelCheckpoint("m.weights.h5", save_weights_only=True)
    profiler = (lambda *_: None) if is_profiled else None
    start = At(lambda: sys.setprofile(profiler), batch=1)
    try:
        callbacks = [save, keras.callbacks.LambdaCallback(**{hook: read}), start]
        model.fit(X, Y, 40, epochs=2, verbose=0, callbacks=callbacks)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    np.testing.assert_equal(*zip(*kernels, strict=True))


def test_training_and_callbacks_that_are_async_safe_do_not_wait(slow_writes):
    class Timer(keras.callbacks.Callback):
        async_safe = True

        def on_epoch_end(self, epoch, logs=None):
            self.times = [*getattr(self, "times", []), time.perf_counter()]
            print(f"{logs.get('loss'):.2f}", max(self.times))

    slow_writes.patience = 60
    save = ModelCheckpoint("m.keras", "none", every_n_epochs=2)
    stop = keras.callbacks.EarlyStopping(patience=9)
    callbacks = [save, Timer(), stop, At(slow_writes.set, batch=3)]
    linear().fit(X, Y, 40, epochs=3, validation_data=VALIDATION, callbacks=callbacks)
    assert slow_writes.was_set
    assert keras.models.load_model("m.keras").optimizer.iterations.numpy() == 2


def test_a_failed_write_is_raised(monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(_keras.SavedModelParts, "write", fail)
    with pytest.raises(OSError, match="No space"):
        linear().fit(X, Y, verbose=0, callbacks=[ModelCheckpoint("run/m.keras")])
    assert [
        each.name for each in Path("run").rglob("*") if not each.name.startswith("kerasx.")
    ] == ["m.keras.state"]
