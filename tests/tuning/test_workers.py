import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

from kerasx.tuning._parallel import _parcel, _shares
from tests.support import BACKEND, TERMINATED, VALIDATION, X, Y, same_on_every_backend
from tests.test_notebook import kernel  # noqa: F401
from tests.tuning.searches import Tally, build, epochs_begun, result_of, search, tuner_in

pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")

# It has no `__main__` guard, and its layer and its callback exist nowhere else.
SCRIPT = """
import os, pathlib, sys, time
import keras, kerasx, numpy as np

@keras.saving.register_keras_serializable()
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x

class Notes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        with open(os.environ.get("NOTES", "notes"), "a") as file:
            print(os.getpid(), file=file)
        if epoch == 2 and os.environ.get("WAITS"):
            time.sleep(float(os.environ["WAITS"]))

def build(hp):
    layers = [keras.Input((4,)), Double(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(hp.Float("rate", 0.001, 0.05), momentum=0.5), "mse")
    return model

def scores(folder, workers):
    x = np.random.default_rng(0).normal(size=(40, 4))
    tuner = kerasx.tuning.RandomSearch(
        build, "val_loss", max_trials=3, seed=1, directory=folder, workers=workers
    )
    tuner.search(x, x[:, 0], epochs=4, batch_size=8, validation_split=0.2, callbacks=[Notes()])
    return [(each.status, each.score) for each in tuner.oracle.trials.values()]
"""


def conditional(hp):
    layers = [keras.Input((4,))]
    if hp.Boolean("deep"):
        with hp.conditional_scope("deep", [True]):
            layers.append(keras.layers.Dense(hp.Choice("width", [2, 3])))
    model = keras.Sequential([*layers, keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.01, 0.1])), "mse")
    return model


def trials_of(tuner):
    trials = tuner.oracle.trials.values()
    return {str(sorted(each.hyperparameters.values.items())): each.score for each in trials}


@pytest.mark.slow
def test_a_random_search_finds_what_one_worker_finds(capsys):
    alone, together = (search(str(n), hypermodel=conditional, workers=n) for n in (1, 2))
    assert trials_of(together) == pytest.approx(trials_of(alone), rel=1e-5)
    best = (each.get_best_models()[0].get_weights()[-2] for each in (alone, together))
    np.testing.assert_allclose(*best, rtol=1e-4)
    assert "Epoch" not in capsys.readouterr().out


@same_on_every_backend
def test_a_grid_is_whole_and_a_death_costs_one_epoch(capsys):
    grid = {"kind": "GridSearch", "hypermodel": conditional, "max_trials": None}
    alone, together = search("alone", **grid), search("together", (6,), workers=2, **grid)
    assert trials_of(together) == trials_of(alone) and len(trials_of(alone)) == 6
    assert epochs_begun("together") == epochs_begun("alone") + 1
    assert "died (signal SIGKILL). It goes on." in capsys.readouterr().err


def fatal_at_one_rate(hp):
    model = build(hp)
    if hp.get("rate") == 0.3:
        print("Last words.", flush=True)
        os._exit(7)
    return model


@same_on_every_backend
def test_a_trial_that_keeps_dying_fails_alone():
    tuner = search("run", kind="GridSearch", hypermodel=fatal_at_one_rate, max_trials=4, workers=2)
    failed = [each for each in tuner.oracle.trials.values() if each.status != "COMPLETED"]
    assert len(tuner.oracle.trials) == 4
    assert [(n.status, n.hyperparameters["rate"]) for n in failed] == [("FAILED", 0.3)]
    assert "exit code 7" in failed[0].message and "Last words." in failed[0].message


def started_script(workers, waits):
    """Returns once two trials are in their third epoch, with every process of the search."""
    Path("script.py").write_text(f"{SCRIPT}\nscores('run', {workers})")
    before = len(Path("notes").read_text().split()) if Path("notes").exists() else 0
    environment = {**os.environ, "WAITS": str(waits)}
    script = subprocess.Popen([sys.executable, "script.py"], env=environment)
    count = 2 if before else 6
    while not Path("notes").exists() or len(Path("notes").read_text().split()) < before + count:
        assert script.poll() is None
        time.sleep(0.1)
    time.sleep(1)  # The second epoch's state is written in the background.
    return script, psutil.Process(script.pid).children(recursive=True)


def assert_all_end(processes):
    _, left = psutil.wait_procs(processes, timeout=5)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@same_on_every_backend
def test_a_script_is_killed_and_terminated_and_goes_on_with_one_worker(monkeypatch):
    script, processes = started_script(2, waits=120)
    script.kill()
    assert script.wait() == -signal.SIGKILL and len(processes) >= 2
    assert_all_end(processes)
    script, processes = started_script(2, waits=5)
    script.terminate()
    assert script.wait(60) == TERMINATED
    assert_all_end(processes)
    exec(SCRIPT, names := {"__name__": "__main__"})
    resumed = names["scores"]("run", 1)
    assert len(Path("notes").read_text().split()) <= 12 + 4
    monkeypatch.setenv("NOTES", "others")
    assert resumed == names["scores"]("whole", 1)


@same_on_every_backend
def test_a_notebook_shows_one_line(kernel):  # noqa: F811
    printed = kernel.run(SCRIPT, "found = scores('two', 2)")
    assert printed.count("\n") == 1 and "Trials 3/3 - best val_loss" in printed
    assert "Epoch 4/4" in Path("two/untitled_project/trial_0/output.txt").read_text()
    assert kernel.run("print(found == scores('one', 1))").endswith("True\n")


@pytest.mark.lengthy
@same_on_every_backend
def test_hyperband_and_folds_in_a_bucket(minio, bucket):
    given = {"storage_options": minio.options, "carry_state": True, "max_epochs": 2, "factor": 2}
    tuner = tuner_in(f"{bucket}/search", "Hyperband", workers=2, **given)
    tuner.search(X, Y, cv=2, callbacks=[Tally("tally")], verbose=0)
    values = [each.hyperparameters.values for each in tuner.oracle.trials.values()]
    epochs = sum(each["tuner/epochs"] - each["tuner/initial_epoch"] for each in values)
    assert any("tuner/trial_id" in each for each in values) and epochs_begun("tally") == 2 * epochs
    assert result_of(tuner_in(f"{bucket}/search", "Hyperband", **given)) == result_of(tuner)


def sent(content):
    _parcel.write(Path("parcel"), content, oracle=object())
    with Path("parcel").open("rb") as file:
        return _parcel.read(file, None), _parcel.read(file, None)


def test_large_arrays_are_mapped_and_a_write_stays_in_its_trial():
    rows = np.arange(100_000.0).reshape(-1, 4)
    np.save("rows.npy", rows)
    arrays = [rows, rows[:, ::2], np.load("rows.npy", mmap_mode="r")]
    arrays += [keras.ops.convert_to_tensor(rows.astype("float32"))] * (BACKEND == "torch")
    for given, first, second in zip(arrays, *sent(arrays), strict=True):
        np.testing.assert_array_equal(first, given)
        assert not np.asarray(first).flags.owndata
        first[0] = -1
        np.testing.assert_array_equal(second, given)
    assert rows[0, 0] == np.load("rows.npy")[0, 0] == 0


def test_a_model_is_sent_with_the_classes_that_the_script_has_not_registered():
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Twice()])
    _parcel.write(Path("parcel"), base, oracle=object())
    with Path("parcel").open("rb") as file:
        sent = _parcel.read(file, oracle=None)
    np.testing.assert_array_equal(sent.predict_on_batch(X), base.predict_on_batch(X))


def test_a_tf_data_pipeline_is_sent_unless_it_calls_python():
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices(X).map(lambda x: x * 2).batch(8)
    np.testing.assert_array_equal(np.concatenate(list(sent(rows)[0])), X * 2)
    generated = tf.data.Dataset.from_generator(lambda: X, output_signature=tf.TensorSpec([4]))
    for data in (generated, iter(each for each in X)):
        with pytest.raises(TypeError, match=r"in `HyperModel.fit`"):
            tuner_in("run", workers=2).search(data, validation_data=VALIDATION)


def test_the_workers_divide_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9}, raising=False)
    monkeypatch.setattr(_shares.loky, "cpu_count", lambda: 6)
    monkeypatch.setattr(_shares, "gpu_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.delenv("OMP_NUM_THREADS")
    shares = _shares.shares_for(3)
    assert [each.cores for each in shares] == [[0, 1], [2, 3], [8, 9]]
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in shares] == ["5", "7", "5"]
    assert {each.environment["OMP_NUM_THREADS"] for each in shares} == {"2"}


@pytest.mark.parametrize(
    "arguments", [{"workers": 0}, {"workers": 1.5}, {"workers": 2, "distribution_strategy": 1}]
)
def test_bad_workers_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"`workers`.*Received: workers="):
        tuner_in("run", **arguments)
