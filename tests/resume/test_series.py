"""`fit` in a loop, against stock Keras."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from kerasx import checkpoints
from kerasx.callbacks import ModelCheckpoint, StopAt
from tests.drop_in.scripts import result_of, run
from tests.drop_in.test_data import tf_rows
from tests.support import (
    ROOT,
    At,
    Crash,
    X,
    Y,
    bits,
    linear,
    outcome,
    restart,
    same_on_every_backend,
)

STOCK = keras.callbacks.ModelCheckpoint
pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")


def loop(setup, turns=10, kind="arrays", slower_at=7):
    model, save, histories = linear(), setup.checkpoint(monitor="loss"), []
    pipeline = kind == "tf.data" and tf_rows().shuffle(37).batch(8)
    for turn in range(turns):
        data = {"x": pipeline} if pipeline else {"x": X, "y": Y, "batch_size": 8}
        if kind == "own labels":
            data["y"] = (Y + model.predict_on_batch(X)[:, 0]) / 2
        if turn == slower_at:
            model.optimizer.learning_rate = model.optimizer.learning_rate / 2
        callbacks = [save, setup.csv(append=True), setup.interrupter]
        histories.append(model.fit(**data, callbacks=callbacks, verbose=0).history)
    return histories, bits(model)


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    "kind",
    ["arrays", *(pytest.param(n, marks=pytest.mark.slow) for n in ("tf.data", "own labels"))],
)
def test_a_restart_passes_over_the_earlier_fits_with_their_own_histories(place, kind, capsys):
    script = functools.partial(loop, kind=kind, slower_at=3)
    expected, _ = run(script, "stock", STOCK)
    with pytest.raises(Crash):
        run(script, "run", batch=48)
    found, batches = run(script, "run")
    assert (found, batches) == (expected, [2, 3, 4])
    printed = capsys.readouterr().out
    assert printed.count("see later weights") == 1
    assert ("the training rows" in printed) == (kind == "own labels")


@same_on_every_backend
def test_the_disk_stays_flat_and_the_series_is_one_curve(place, command):
    counts = []
    for turns in (10, 20):
        run(functools.partial(loop, turns=turns), "run")
        counts.append(len(place.names("run")))
    (histories, _), _ = run(functools.partial(loop, turns=20), "stock", STOCK)[0]
    assert counts[0] == counts[1]
    assert checkpoints.history(place("run"), phase=3) == histories[2]
    assert "Phases 1-20" in command("show", place("run"))
    command("plot", place("run"))


@same_on_every_backend
def test_an_edit_whose_starting_weights_are_gone_is_refused_with_its_remedy(command):
    run(loop, "run")
    edited = functools.partial(loop, slower_at=3)
    with pytest.raises(checkpoints.CheckpointError, match=r"Call 4 .*learning_rate.*--phase 1`"):
        run(edited, "run")
    command("rewind", "run", "--phase", 1)
    assert run(edited, "run")[0] == run(edited, "stock", STOCK)[0]


@same_on_every_backend
def test_a_script_that_raises_its_budget_from_fit_to_fit():
    def script(folder, budgets):
        restart()
        model, epochs = linear(), []
        for steps in budgets:
            callbacks = [ModelCheckpoint(folder), StopAt(steps=steps)]
            epochs.append(model.fit(X, Y, 8, 4, 0, callbacks).epoch)
        return outcome(model), epochs

    script("run", [7, 12])
    assert script("run", [7, 12, 99]) == script("whole", [7, 12, 99])
    assert outcome_of_stock() == script("run", [7, 12, 99])[0]


def outcome_of_stock():
    (model := linear()).fit(X, Y, 8, 4, 0)
    return outcome(model)


@same_on_every_backend
def test_models_that_each_spend_a_budget_are_each_trained():
    def script(setup):
        models = [linear(), keras.models.clone_model(linear())]
        for each in models:
            each.compile("sgd", "mse")
            each.fit(X, Y, 8, 4, 0, [setup.checkpoint(), StopAt(steps=7)])
        return list(map(result_of, models))

    assert run(script, "run") == run(script, "stock", STOCK)


TWO_FITS = """
import os, signal, sys, keras, kerasx, numpy as np

x = np.random.default_rng(0).normal(size=(8, 2))
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
for epochs in (1, 2):
    model.compile("sgd", "mse")
    log = keras.callbacks.CSVLogger("log.csv", append=True)
    save = kerasx.callbacks.ModelCheckpoint("run/best.keras", "loss", save_best_only=True)
    model.fit(x, x[:, 0], epochs=epochs, callbacks=[save, log], verbose=0)
    if sys.argv[1] == "raises":
        raise RuntimeError
    if sys.argv[1] == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if sys.argv[1] == "first" and epochs == 2:
        os._exit(0)
"""


@same_on_every_backend
def test_what_a_real_process_leaves_at_its_exit(command, monkeypatch):
    def start(how):
        done = subprocess.run([sys.executable, "-c", TWO_FITS, how], capture_output=True, text=True)
        return done.stdout, Path("run/best.keras").read_bytes(), Path("log.csv").read_text()

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    _, *files = start("first")
    assert list(start("raises")[1:]) == files
    start("is killed")
    assert "best.keras is outdated" in command("show", "run")
    printed, *again = start("ends")
    assert again == files and "nothing is trained" in printed
    assert "the starting weights" in start("ends")[0], "it has no seed, and has run to its end"


@pytest.mark.parametrize("differs", ["the data", "a schedule", "the weights"])
@pytest.mark.parametrize("raises", [False, True])
@same_on_every_backend
def test_another_fit_after_a_pause_or_an_error_is_trained(differs, raises):
    def script(setup):
        results = []
        for turn in range(2):
            model, rate = linear(), 0.01 * (1 + turn * (differs == "a schedule"))
            model.layers[0].bias.assign([turn * (differs == "the weights")])
            data = tf_rows().skip(turn * (differs == "the data")).take(32).batch(8)
            schedule = keras.callbacks.LearningRateScheduler(
                functools.partial(lambda rate, epoch, _: rate, rate)
            )
            with contextlib.suppress(Crash):
                stop = At(batch=6) if raises else StopAt(steps=6)
                model.fit(data, epochs=3, callbacks=[schedule, setup.checkpoint(), stop], verbose=0)
            results.append(bits(model))
        return results

    assert run(script, "run")[0][0] == run(script, "stock", STOCK)[0][0]
