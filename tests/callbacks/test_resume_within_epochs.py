"""Runs that are interrupted between any two batches."""

import signal
import subprocess
import sys

import keras
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from kerasx.data import Batches
from tests import children
from tests.callbacks.test_resume import unbuilt
from tests.data.recorder import ROWS, recorder, rows_seen
from tests.support import (
    ROOT,
    TERMINATED,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    batches,
    in_process,
    kill,
    linear,
    outcome,
    restart,
    same_on_every_backend,
    stop_at,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:Your input ran out of data")


class Warmup(keras.callbacks.Callback):
    """Has state that moves with every batch."""

    steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * 1.01

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1

    def on_epoch_end(self, epoch, logs=None):
        logs["steps"] = self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    ("tracked", "steps_per_execution", "steps_per_epoch", "crashes"),
    [
        (True, 1, None, [7, 1, 2]),
        (True, 2, None, [4, 1]),
        (True, 1, 4, [5, 1]),
        (True, 2, 7, [5, 1]),
        (False, 1, None, [7, 3]),
        (False, 2, None, [4, 2]),
    ],
)
def test_no_batch_is_lost_or_doubled(tracked, steps_per_execution, steps_per_epoch, crashes):
    """The second crash comes within the first resumed epoch."""

    def fit(filepath, seed, *crash):
        restart()
        model = recorder(steps_per_execution, seed)
        data = Batches(ROWS, ROWS, batch_size=4, seed=0)
        callbacks = [Warmup()]
        save = ModelCheckpoint(filepath, save_freq=1, track=[*callbacks, *[data] * tracked])
        # Untracked and listed last, it would apply twice in a resumed epoch.
        decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
        model.fit(
            **({"x": data} if tracked else {"x": ROWS, "y": ROWS, "batch_size": 4}),
            epochs=3,
            shuffle=False,
            steps_per_epoch=steps_per_epoch,
            validation_data=(ROWS, ROWS),
            validation_freq=2,
            callbacks=[*callbacks, save, decay, *crash],
            verbose=0,
        )
        return model

    whole = fit("whole", 0)
    for seed, batch in enumerate(crashes):
        with pytest.raises(Crash):
            fit("run", seed, At(batch=batch))
        assert checkpoints.latest("run").epoch == 1
    assert outcome(fit("run", 9)) == outcome(whole)
    if steps_per_epoch is None:
        assert sorted(rows_seen(whole)) == sorted(ROWS.ravel().tolist() * 3)
        assert checkpoints.latest("run").step == 15


@pytest.mark.slow
def test_untracked_data_of_unknown_length_saved_at_its_last_batch():
    import tensorflow as tf

    def fit(filepath, *crash):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True).batch(8)
        model, save = linear(metrics=["mae"]), ModelCheckpoint(filepath, save_freq=5)
        model.fit(data, epochs=2, shuffle=False, callbacks=[save, *crash], verbose=0)
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", At(batch=5))
    assert checkpoints.latest("run").batch == 5
    assert fit("run") == fit("whole")


@pytest.mark.slow
def test_an_unbuilt_model_and_tracked_validation_data():
    def fit(filepath, seed, *crash):
        model, data, validation = unbuilt(seed), batches(), batches(seed=2)
        saving = {"save_freq": 2, "track": [validation, data]}
        arguments = {"validation_data": validation, "validation_steps": 2}
        train(model, filepath, data=data, after=crash, saving=saving, **arguments)
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", 0, At(batch=9))
    assert fit("run", 1) == fit("whole", 0)


def test_every_seconds():
    with pytest.raises(Crash):
        train(linear(), "run/{epoch}.keras", saving={"every_seconds": 1e-9}, after=[At(batch=7)])
    assert (checkpoints.latest("run").step, checkpoints.latest("run").batch) == (7, 2)
    with pytest.raises(Crash):
        train(linear(), "slow", saving={"every_seconds": 3600}, after=[At(batch=7)])
    assert checkpoints.latest("slow").step == 5


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("listed", ["before", "after"])
def test_stop_training_within_an_epoch_only_pauses_the_run(listed):
    def fit(filepath, *stops):
        model, data = linear(), batches()
        patience = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10)
        callbacks = [patience, ModelCheckpoint(filepath, track=[data, patience])]
        callbacks = [*stops, *callbacks] if listed == "before" else [*callbacks, *stops]
        model.fit(data, epochs=3, validation_data=VALIDATION, callbacks=callbacks, verbose=0)
        return outcome(model)

    fit("run", stop_at(batch=7))
    assert (checkpoints.latest("run").epoch, checkpoints.latest("run").step) == (1, 7)
    assert fit("run") == fit("whole")


def test_changed_metrics_are_named():
    train(linear(), after=[stop_at(batch=2)])
    with pytest.warns(KerasxWarning, match="metrics have changed"):
        train(linear(metrics=["mae"]))


@pytest.mark.slow
def test_sigterm_saves_the_batch_and_ends_the_process(tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    children.full_run(whole)
    assert in_process(children.full_run, stopped, 0, signal.SIGTERM, batch=7) == TERMINATED
    assert checkpoints.latest(stopped).step == 8, "it came after the checkpoint's hook of batch 7"
    assert not (stopped / "outcome").exists()
    # The batch that it then finishes is its epoch's last.
    assert in_process(children.full_run, stopped, 1, signal.SIGTERM, batch=1) == TERMINATED
    assert (checkpoints.latest(stopped).epoch, checkpoints.latest(stopped).batch) == (2, 0)
    children.full_run(stopped, seed=2)
    assert children.outcome_in(stopped) == children.outcome_in(whole)


def test_ctrl_c_in_a_notebook():
    train(whole := linear(), "whole")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model, data = linear(), batches()
    save = ModelCheckpoint("run", track=[data])

    def fit(action):
        model.fit(data, epochs=3, callbacks=[At(action, batch=3), save], verbose=0)

    with pytest.raises(KeyboardInterrupt):
        fit(lambda: kill(signal.SIGINT))
    assert checkpoints.latest("run").step == 3
    with pytest.raises(KeyboardInterrupt):
        fit(lambda: [kill(signal.SIGINT) for _ in range(2)])
    assert checkpoints.latest("run").step == 5, "a second Ctrl-C doesn't wait for a save"
    fit(lambda: None)
    assert outcome(model) == outcome(whole)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_the_programs_own_handler_runs_and_fit_does_not_return():
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with pytest.raises(SystemExit, match="143"):
            train(linear(), after=[At(lambda: kill(signal.SIGTERM), epoch=3)])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM]
    assert checkpoints.current_epoch("run") == 3


@same_on_every_backend
def test_ctrl_c_ends_a_script_by_that_signal(tmp_path):
    script = f"from tests import children; children.full_run({str(tmp_path)!r}, 0, 2, batch=2)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == -signal.SIGINT
    assert "Stopped at step 3" in result.stdout
