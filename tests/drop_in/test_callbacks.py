"""Stock and home-made callbacks, none of them tracked, against stock Keras never stopped."""

import collections
import gc
import itertools
import logging
import pickle
import signal
import time
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints, summary
from kerasx._storage._lock import Lock
from kerasx.callbacks import ModelCheckpoint, TensorBoard
from kerasx.summary import _listening
from tests.drop_in.scripts import assert_drop_in, result_of, run, run_and_store
from tests.support import (
    VALIDATION,
    At,
    Crash,
    Scripted,
    X,
    Y,
    classifier,
    crash,
    in_process,
    linear,
    outcome,
    restart,
    same_on_every_backend,
)


class Warmup(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.count = steps, 0

    def on_train_begin(self, logs=None):
        self.peak = float(self.model.optimizer.learning_rate.numpy())

    def on_train_batch_begin(self, batch, logs=None):
        self.count += 1
        if self.count <= self.steps:
            self.model.optimizer.learning_rate = self.peak * self.count / self.steps


class Collector(keras.callbacks.Callback):
    """Holds its state in every usual way."""

    def __init__(self, losses):
        super().__init__()
        self.losses, self.by_name = losses, collections.defaultdict(list)
        self.rng, self.mean = np.random.default_rng(0), keras.metrics.Mean()
        self.counts, self.is_first = np.zeros(5), False
        self.inner = Warmup(0)

    def on_epoch_begin(self, epoch, logs=None):
        self.is_first = True

    def on_batch_end(self, batch, logs=None):
        self.losses.append((logs["loss"], self.is_first))
        self.counts[batch] += self.rng.random()
        self.mean.update_state(logs["loss"])
        self.is_first = False
        self.inner.on_train_batch_begin(batch)

    def on_epoch_end(self, epoch, logs=None):
        self.by_name[f"epoch {epoch}"].append(self.inner.count)
        logs["drawn"] = float(self.counts.sum()) + float(self.mean.result())


def with_everything(setup, position=0):
    model, losses = classifier(), []
    callbacks = [
        Warmup(9),
        collector := Collector(losses),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.95),
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, cooldown=1, min_delta=10),
        keras.callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(setup.folder / "accuracy.keras", "accuracy", 0, True),
        setup.csv(),
        setup.interrupter,
    ]
    callbacks.insert(position, setup.checkpoint(save_best_only=True))
    model.fit(X, Y, 8, epochs=9, validation_data=VALIDATION, callbacks=callbacks, verbose=0)
    assert model.history.epoch == [0, 1, 2, 3, 4], "EarlyStopping has ended the run"
    return result_of(model), losses, collector.by_name


@pytest.mark.slow
def test_a_process_that_is_killed_twice(tmp_path):
    expected, _ = run(with_everything, "stock", keras.callbacks.ModelCheckpoint)
    for batch in (8, 10):
        assert in_process(run_and_store, with_everything, tmp_path / "ours", batch) == -9
    assert in_process(run_and_store, with_everything, tmp_path / "ours") == 0
    assert pickle.loads(Path("ours/result").read_bytes()) == expected
    assert run(with_everything, "ours") == (expected, [])


@pytest.mark.parametrize("position", [3, 8])
@same_on_every_backend
def test_the_checkpoint_may_be_anywhere_in_the_list(position):
    assert_drop_in(lambda setup: with_everything(setup, position), 13)


class Budget(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.seen = steps, 0

    def on_train_batch_end(self, batch, logs=None):
        self.seen += 1
        self.model.stop_training = self.seen >= self.steps


def stopped_by(make_stopper):
    def script(setup):
        model = linear(metrics=["mae"])
        callbacks = [setup.checkpoint(save_best_only=True), make_stopper(), setup.csv()]
        callbacks += [setup.interrupter]
        model.fit(X, Y, 8, epochs=6, validation_data=VALIDATION, callbacks=callbacks, verbose=0)
        return result_of(model)

    return script


@pytest.mark.parametrize(
    ("stopper", "tight", "loose"),
    [
        (Budget, 7, 18),
        (Budget, 10, 18),
        (lambda patience: keras.callbacks.EarlyStopping(min_delta=10, patience=patience), 1, 3),
    ],
)
@same_on_every_backend
def test_a_stopped_run_stays_stopped_until_its_limit_is_lifted(stopper, tight, loose):
    script = stopped_by(lambda: stopper(tight))
    expected = assert_drop_in(script, 4)
    assert run(script, "ours") == (expected, [])
    script = stopped_by(lambda: stopper(loose))
    expected, _ = run(script, "stock, loose", keras.callbacks.ModelCheckpoint)
    assert run(script, "ours")[0] == expected


class Timer(keras.callbacks.Callback):
    def __init__(self, label):
        super().__init__()
        self.label, self.epochs = label, 0

    def on_train_begin(self, logs=None):
        self.start = time.time()

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1


@same_on_every_backend
def test_only_what_training_has_changed_is_restored_and_ignore_leaves_one_out():
    for epochs, label in [(1, "first"), (2, "second")]:
        restart()
        timers, before = [Timer(label), Timer(label)], time.time()
        save = ModelCheckpoint("run", ignore=timers[1:])
        linear().fit(X, Y, epochs=epochs, callbacks=[save, *timers], verbose=0)
    assert [(each.label, each.epochs) for each in timers] == [("second", 2), ("second", 1)]
    assert timers[0].start >= before


@same_on_every_backend
def test_an_attribute_that_can_not_be_saved_is_named_once_and_on_resume(capsys):
    class Cycling(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.rates = itertools.cycle([epoch])

    def fit(epochs):
        restart()
        linear().fit(X, Y, epochs=epochs, callbacks=[ModelCheckpoint("run"), Cycling()], verbose=0)

    with pytest.warns(KerasxWarning, match=r"can't hold Cycling\.rates.*`ignore`") as caught:
        fit(3)
    assert len([each for each in caught if each.category is KerasxWarning]) == 1
    fit(4)
    assert "Not restored: Cycling.rates (it can't be saved)" in capsys.readouterr().out


@same_on_every_backend
def test_a_bar_that_each_epoch_makes_and_a_logger_are_left_alone():
    class Bar(keras.callbacks.Callback):
        def __init__(self, shared):
            super().__init__()
            self.bar, self.logger, self.notes = (
                None,
                logging.getLogger("bar"),
                {0: 0, "all": shared},
            )

        def on_epoch_begin(self, epoch, logs=None):
            self.bar = keras.utils.Progbar(5, verbose=0)
            logging.getLogger(f"another {id(self)}")

        def on_train_batch_end(self, batch, logs=None):
            self.bar.update(batch + 1)
            self.notes["all"].append(batch)

    def script(setup):
        callbacks = [setup.checkpoint(), Bar(shared := []), setup.interrupter]
        linear().fit(X, Y, 8, epochs=2, callbacks=callbacks, verbose=0)
        return shared

    assert_drop_in(script, 8)


@same_on_every_backend
def test_a_callback_is_restored_whatever_its_package():
    logger = type("MetricsLogger", (Timer,), {"__module__": "wandb.integration.keras"})
    for epochs in (1, 3):
        restart()
        callbacks = [ModelCheckpoint("run"), logger("")]
        linear().fit(X, Y, epochs=epochs, callbacks=callbacks, verbose=0)
    assert callbacks[1].epochs == 3


@same_on_every_backend
def test_a_container_that_would_lose_its_class_is_named():
    class Dating(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.ends = [time.localtime()]

    with pytest.warns(KerasxWarning, match=r"can't hold Dating\.ends"):
        linear().fit(X, Y, callbacks=[ModelCheckpoint("run"), Dating()], verbose=0)


@same_on_every_backend
def test_a_log_that_other_runs_append_to_keeps_their_rows():
    def fit(name, epochs, *crash):
        restart()
        log = keras.callbacks.CSVLogger("all.csv", append=True)
        callbacks = [log, *crash, ModelCheckpoint(name)]
        linear().fit(X, Y, epochs=epochs, callbacks=callbacks, verbose=0)

    with pytest.raises(Crash):
        fit("first", 3, At(epoch=3))
    fit("second", 2)
    fit("first", 3)
    rows = Path("all.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == ["epoch", "0", "1", "0", "1", "2"]


@same_on_every_backend
def test_added_and_removed_callbacks_are_named(capsys):
    for epochs, other in [(1, Timer("")), (2, keras.callbacks.EarlyStopping("loss"))]:
        restart()
        linear().fit(X, Y, epochs=epochs, callbacks=[ModelCheckpoint("run"), other], verbose=0)
    line = capsys.readouterr().out
    assert "Changed since: Timer: removed; EarlyStopping: added." in line


@same_on_every_backend
def test_a_list_of_the_scripts_own_and_a_callback_that_wraps_the_checkpoint():
    def script(setup):
        model = linear()
        inner = keras.callbacks.CallbackList([setup.checkpoint(), Warmup(9)])
        callbacks = keras.callbacks.CallbackList([inner, setup.interrupter], True, model=model)
        model.fit(X, Y, 8, epochs=3, callbacks=callbacks, verbose=0)
        return result_of(model)

    assert_drop_in(script, 8)


class Failing(keras.utils.PyDataset):
    num_batches = 5

    def __getitem__(self, index):
        return (X, Y) if index < 3 else crash()


@pytest.mark.parametrize(
    "arguments",
    [
        {"callbacks": [At(batch=1)]},
        {"callbacks": [keras.callbacks.LambdaCallback(on_train_end=lambda logs: crash())]},
        {"x": Failing(), "y": None, "shuffle": False},
        {"validation_data": (X, Y[:3])},
        {"validation_data": (X[:, :3], Y)},
    ],
    ids=["a hook", "the last hook", "the data", "making the validation", "validating"],
)
def test_a_fit_that_raises_lets_go_of_everything(arguments):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model, ours = linear(), [ModelCheckpoint("run"), TensorBoard("logs")]
    attributes = set(vars(model))
    callbacks = [*ours, *arguments.get("callbacks", [])]
    with pytest.raises(Exception):  # noqa: B017
        model.fit(**{"x": X, "y": Y, **arguments, "callbacks": callbacks}, verbose=0)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert not [path for path in Lock._held if path.name == "kerasx.lock"]
    assert not _listening._callbacks
    assert not {"evaluate", "_should_eval"} & (set(vars(model)) - attributes)
    summary.scalar("unheard", 1.0)
    ours[1].log_dir = "other logs"
    assert model.fit(X, Y, epochs=2, callbacks=ours, verbose=0).epoch == [0, 1]


def test_the_callback_does_not_keep_the_data_alive():
    x, save = X.copy(), ModelCheckpoint("run")
    linear().fit(x, Y, callbacks=[save], verbose=0)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_an_edited_learning_rate_can_be_forced_once():
    def fit(rate, epochs, **arguments):
        restart()
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        callbacks = [ModelCheckpoint("run", **arguments), halve]
        model = linear(0, keras.optimizers.SGD(rate))
        return model.fit(X, Y, epochs=epochs, callbacks=callbacks, verbose=0).history

    fit(0.125, 2)
    for epochs in (3, 4):
        history = fit(0.25, epochs, force_learning_rate=True)
    assert history["learning_rate"] == [1 / 16, 1 / 32, 1 / 8, 1 / 16]


@same_on_every_backend
def test_a_schedule_may_take_the_place_of_a_rate():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.0625, 0.0])
    for epochs, rate in [(1, 0.0625), (2, schedule)]:
        restart()
        model = linear(0, keras.optimizers.SGD(rate))
        model.fit(X, Y, epochs=epochs, callbacks=[ModelCheckpoint("run")], verbose=0)
    checkpoints.restore(
        first := linear(1), checkpoints.list_checkpoints("run")[0], weights_only=True
    )
    np.testing.assert_equal(model.get_weights(), first.get_weights())
    assert model.optimizer.iterations.numpy() == 4


@same_on_every_backend
def test_what_grows_with_the_run_is_not_written_again():
    def fit(filepath, epochs):
        log = keras.callbacks.CSVLogger(f"{filepath}.csv")
        notes = Scripted([f"{epoch} " * 7000 for epoch in range(10, 99)], "note")
        callbacks = [notes, log, ModelCheckpoint(filepath)]
        (model := linear()).fit(X, Y, epochs=epochs, callbacks=callbacks, verbose=0)
        return outcome(model), Path(f"{filepath}.csv").read_text()

    def files_of(state):
        return {path.stat().st_ino: path.stat().st_size for path in state.path.rglob("*.*")}

    keeping = ModelCheckpoint("kept", max_to_keep=3)
    notes = Scripted([f"{epoch} " * 7000 for epoch in range(10, 99)], "note")
    linear().fit(X, Y, epochs=46, callbacks=[notes, keeping], verbose=0)
    # The oldest is the state with the lowest loss.
    _, third, second, newest = map(files_of, checkpoints.list_checkpoints("kept"))
    assert not newest.keys() & second.keys(), "damage to one leaves the other"
    assert sum(newest[n] for n in newest.keys() - third.keys()) < sum(newest.values()) / 4
    fit("run", 20)
    assert fit("run", 22) == fit("whole", 22)
