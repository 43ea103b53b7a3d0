"""Edited scripts, against stock Keras on the edited script."""

import argparse
import functools
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints, fit_cycles
from kerasx._position import _rows
from kerasx._resume._destination import Destination
from kerasx._resume._exit import end_script
from kerasx.callbacks import ModelCheckpoint
from tests.drop_in.scripts import assert_drop_in, files_in, result_of, run
from tests.stores import stored
from tests.support import VALIDATION, Crash, X, Y, linear, only_on, restart, same_on_every_backend

STOCK = keras.callbacks.ModelCheckpoint


def script(setup, name="best.keras", saving=None, **edits):
    given = {"dropout": 0.1, "rate": 0.05, "loss": "mse", "x": X, "epochs": 3, **edits}
    hidden = keras.layers.Dense(3, given.get("activation"), kernel_regularizer=given.get("penalty"))
    hidden.trainable = not given.get("is_frozen")
    layers = [hidden, keras.layers.Dropout(given["dropout"]), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.SGD(given["rate"], given.get("momentum", 0.0)), given["loss"])
    ours = (saving or {}) if setup.library is not STOCK else {}
    save = setup.checkpoint(name, save_best_only=name == "best.keras", **ours)
    model.fit(
        given["x"],
        Y,
        given.get("batch_size", 8),
        given["epochs"],
        0,
        [save, setup.csv(append=True), setup.interrupter],
        validation_data=given.get("validation", VALIDATION),
        class_weight=given.get("class_weight"),
    )
    return result_of(model)


def edited(**edits):
    return functools.partial(script, **edits)


def crash(script, folder="run", batch=12):
    with pytest.raises(Crash):
        run(script, folder, batch=batch)


EDITS = {
    "Dropout#1.rate: 0.1 -> 0.5": {"dropout": 0.5},
    "loss: mse -> mae": {"loss": "mae"},
    "Dense#1.activation: linear -> tanh": {"activation": "tanh"},
    "Dense#1.kernel_regularizer.l2: None -> 0.01": {"penalty": "l2"},
    "Dense#1.trainable: True -> False": {"is_frozen": True},
    "learning_rate: 0.05 -> 0.01": {"rate": 0.01},
    "optimizer.momentum: 0.0 -> 0.9": {"momentum": 0.9},
    "batch_size: 8 -> 16": {"batch_size": 16},
    "class_weight[1]: None -> 2.0": {"class_weight": {0: 1.0, 1: 2.0}},
    "give that a seed": {"x": -X},
    "the validation rows": {"validation": (X[:8], Y[:8])},
    "epochs: 3 -> 1": {"epochs": 1},
}


@pytest.mark.parametrize("named", EDITS)
@same_on_every_backend
def test_an_edit_is_named_and_starts_a_new_run(named, capsys):
    crash(script)
    assert run(edited(**EDITS[named]), "run") == run(edited(**EDITS[named]), "stock", STOCK)
    [line] = capsys.readouterr().out.splitlines()
    assert named in line and "--run 1" in line


@pytest.mark.slow
def test_the_earlier_run_is_kept_and_undoing_the_edit_finds_it(place, command):
    first, second = edited(name="{epoch}.keras"), edited(name="{epoch}.keras", loss="mae", epochs=1)
    crash(first)
    before = files_in(place.pull("run"))
    assert run(second, "run")[0] == run(second, "stock-second", STOCK)[0]
    [earlier] = command("show", place("run"), "--json")["earlier_runs"]
    assert "Earlier run 1" in command("show", place("run")) and "loss" in earlier["reason"]
    assert checkpoints.latest(earlier["path"]).step == 11
    assert files_in(place.pull("run/epoch.keras.state/run-1")).items() < before.items()
    command("verify", place("run"))
    found, batches = run(first, "run")
    assert (found, len(batches)) == (run(first, "stock-first", STOCK)[0], 4)
    assert run(second, "run") == (run(second, "stock-again", STOCK)[0], [])


@same_on_every_backend
def test_an_edit_that_dies_before_its_first_save_changes_nothing(place):
    expected, _ = run(script, "run")
    crash(edited(loss="mae"), batch=1)
    assert checkpoints.current_epoch(place("run")) == 3
    assert run(script, "run") == (expected, [])


@same_on_every_backend
def test_three_earlier_runs_are_kept_with_the_longest(place, command):
    for rate, epochs in [(0.01, 1), (0.02, 3), (0.03, 1), (0.04, 1), (0.05, 1), (0.06, 1)]:
        run(edited(rate=rate, epochs=epochs), "run")
    assert [n["run"] for n in command("show", place("run"), "--json")["earlier_runs"]] == [2, 4, 5]
    names = place.names("run/best.keras.state")
    assert {n[:6].rstrip("/b") for n in names if n.startswith(("run-", "epoch"))} == {
        *("run-02", "run-04", "run-05", "run-06", "run-2", "run-4", "run-5")
    }


@same_on_every_backend
def test_a_rewind_to_an_earlier_run_goes_on_once_in_spite_of_the_edit(place, command, capsys):
    crash(script)
    run(edited(rate=0.01), "run")
    assert "must be one of [1, 2]" in command("rewind", place("run"), "--run", 3, status=2)
    command("rewind", place("run"), "--run", 1)
    _, batches = run(edited(rate=0.01), "run")
    assert len(batches) == 4 and "Changed since: learning_rate" in capsys.readouterr().out
    assert run(edited(rate=0.01), "run")[1] == []
    assert len(run(edited(rate=0.02), "run")[1]) == 15


@same_on_every_backend
def test_going_on_with_another_loss_starts_the_best_afresh(capsys):
    crash(script)
    old = Path("run/best.keras").read_bytes()
    worse = edited(
        loss=lambda y, predicted: keras.losses.mean_squared_error(y, predicted) + 9,
        saving={"resume": "always"},
    )
    ((_, _, history), _), batches = run(worse, "run")
    assert len(batches) == 4 and "Changed since: loss: mse -> <lambda>" in capsys.readouterr().out
    assert checkpoints.best("run").logs["val_loss"] == history["val_loss"][-1] > 9
    assert [each.read_bytes() for each in Path("run").rglob("best-at-*")] == [old]


class Scaled(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.by = factor

    def call(self, x):
        return x * self.by


@pytest.mark.parametrize(
    "make",
    [
        lambda x, is_edited: Scaled(1 + is_edited)(x),
        lambda x, is_edited: x * (1 + is_edited),
        lambda x, is_edited: keras.layers.Lambda(
            (lambda z: z + 1) if is_edited else lambda z: z - 1
        )(x),
        lambda x, is_edited: (relu := keras.ops.relu(x)) + (x if is_edited else relu),
    ],
    ids=["an argument", "a constant", "own code", "the wiring"],
)
@same_on_every_backend
def test_an_edit_that_changes_no_variable(make):
    def script(is_edited, setup):
        inputs = keras.Input((4,))
        (model := keras.Model(inputs, keras.layers.Dense(1)(make(inputs, is_edited)))).compile(
            "sgd", "mse"
        )
        model.fit(
            X, Y, callbacks=[setup.checkpoint("w.weights.h5", save_weights_only=True)], verbose=0
        )
        return result_of(model)

    run(functools.partial(script, False), "run")
    again = functools.partial(script, True)
    assert run(again, "run") == run(again, "stock", STOCK)


@same_on_every_backend
def test_an_edit_reaches_a_later_fit_on_another_filepath():
    def script(rate, setup):
        model = linear(0, keras.optimizers.SGD(rate))
        model.fit(X, Y, 8, 1, 0, [setup.checkpoint("head.keras")])
        model.compile("sgd", "mse")
        model.fit(X, Y, 8, 2, 0, [setup.checkpoint("all.keras"), setup.interrupter])
        return result_of(model)

    crash(functools.partial(script, 0.1), batch=7)
    again = functools.partial(script, 0.01)
    assert run(again, "run") == run(again, "stock", STOCK)


@same_on_every_backend
def test_fits_with_changing_sets_of_checkpoints():
    def script(setup):
        model = linear()
        for names in ("a", "b", "b", "ab", "a"):
            saves = [setup.checkpoint(f"{each}.keras") for each in names]
            model.fit(X, Y, 8, 1, 0, [*saves, setup.interrupter])
        return result_of(model)

    crash(script, batch=18)
    found, batches = run(script, "run")
    assert (found, len(batches)) == (run(script, "stock", STOCK)[0], 8)
    assert run(script, "run") == (found, [])


def test_edited_cycles_start_a_new_run():
    def train(folder, size):
        restart()
        callbacks = [ModelCheckpoint(folder)]
        fit_cycles(
            model := linear(),
            lambda cycle: (X, Y + cycle),
            2,
            batch_size=size,
            callbacks=callbacks,
            verbose=0,
        )
        return result_of(model)

    train("run", 8)
    assert train("run", 16) == train("fresh", 16)


@pytest.mark.parametrize("has_ended", [False, True])
@same_on_every_backend
def test_other_starting_weights_count_once_the_script_has_ended(place, has_ended):
    def script(offset, setup):
        (model := linear()).layers[0].bias.assign([offset])
        model.fit(X, Y, 8, 1, 0, [setup.checkpoint(), setup.interrupter])

    run(functools.partial(script, 0.0), "run")
    end_script(has_failed=not has_ended)
    assert len(run(functools.partial(script, 1.0), "run")[1]) == 5 * has_ended


@pytest.mark.parametrize(
    ("first_crash", "file", "arguments", "is_restart"),
    [
        (None, 2, {"initial_epoch": 2, "epochs": 4}, False),
        (None, 4, {"epochs": 5}, False),
        (None, 4, {"epochs": 4, "x": -X}, False),
        (13, 2, {"initial_epoch": 2, "epochs": 4}, True),
        (13, 2, {"epochs": 4}, True),
    ],
)
@same_on_every_backend
def test_a_script_that_loads_the_run_s_file(first_crash, file, arguments, is_restart):
    def script(load, arguments, setup):
        model = keras.models.load_model(setup.folder / f"{load}.keras") if load else linear()
        slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        callbacks = [slower, setup.checkpoint("{epoch}.keras"), setup.interrupter]
        model.fit(**{"x": X, **arguments}, y=Y, batch_size=8, callbacks=callbacks, verbose=0)
        return result_of(model)

    first, second = (
        functools.partial(script, 0, {"epochs": 4}),
        functools.partial(script, file, arguments),
    )
    expected, _ = run(first, "stock", STOCK)
    crash(first, batch=first_crash) if first_crash else run(first, "run")
    if not is_restart:
        expected, _ = run(second, "stock", STOCK)
        crash(second, batch=3)
    assert run(second, "run")[0] == expected


@only_on("tensorflow")
def test_a_vocabulary_comes_back_in_its_order():
    def train(folder, words, epochs):
        restart()
        keras.utils.set_random_seed(0)
        lookup = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=1)
        layers = [lookup, keras.layers.Embedding(5, 1), keras.layers.Flatten()]
        (model := keras.Sequential([keras.Input((), dtype="string"), *layers])).compile(
            "sgd", "mse"
        )
        texts = keras.ops.convert_to_tensor(["a", "b", "c"])
        model.fit(
            texts,
            np.arange(3.0),
            epochs=epochs,
            callbacks=[ModelCheckpoint(stored(folder))],
            verbose=0,
        )
        return result_of(model), model.predict(texts, verbose=0).tolist()

    train("run", ["a", "b", "c"], 1)
    assert train("run", ["c", "a", "b"], 2) == train("whole", ["a", "b", "c"], 2)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64", "U3", "object"])
@same_on_every_backend
def test_rows_are_compared_whole_and_in_any_order(dtype):
    rng = np.random.default_rng(0)
    for shape in [(50,), (50, 2), (50, 3, 3), (3000, 100)]:
        x, y = rng.integers(1, 100, shape).astype(dtype), np.arange(shape[0])
        (rows, order), other = _rows.describe([x, y]), rng.permutation(len(x))
        shuffled = _rows.describe([x[other], y[other]])
        assert shuffled[0] == rows and shuffled[1] != order
        assert _rows.describe([x, y[other]])[0] != rows
        if dtype.startswith("float"):
            assert _rows.describe([-x, y])[0] != rows
        x.flat[rng.integers(x.size)] = 0
        assert _rows.describe([x, y])[0] != rows


class Peak(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate):
        self.highest = rate

    def __call__(self, step):
        return self.highest


def scheduled(read):
    return {"callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch: float(read()))]}


def without_decay(value):
    optimizer = keras.optimizers.AdamW(0.1, 0.5)
    optimizer.exclude_from_weight_decay(var_names=["kernel" if value > 0.015 else "bias"])
    return {"optimizer": optimizer}


HIDDEN = {
    "an option": lambda n: (lambda args: scheduled(lambda: args.rate))(argparse.Namespace(rate=n)),
    "an item": lambda n: (lambda options: scheduled(lambda: options["rate"]))({"rate": n}),
    "a list": lambda n: (lambda rates: scheduled(lambda: rates[0]))([n]),
    "an array": lambda n: (lambda rates: scheduled(lambda: rates[0]))(np.array([n])),
    "an attribute by another name": lambda n: {"optimizer": keras.optimizers.SGD(Peak(n))},
    "what is spared weight decay": without_decay,
}


@pytest.mark.parametrize("where", HIDDEN)
@same_on_every_backend
def test_an_edit_of_a_value_that_own_code_reads(where):
    def train(folder, value):
        restart()
        given = HIDDEN[where](value)
        callbacks = [*given.get("callbacks", ()), ModelCheckpoint(folder)]
        (model := linear(0, given.get("optimizer"))).fit(X, Y, callbacks=callbacks, verbose=0)
        end_script(has_failed=False)
        return result_of(model)

    assert train("run", 0.01) != train("run", 0.02) == train("fresh", 0.02)


@same_on_every_backend
def test_a_user_s_own_model_under_a_run_s_name_is_not_lost(place):
    run(edited(name="{epoch}.keras"), "run")
    linear(7).save("mine.keras")
    for name in ("1.keras", "3.keras"):
        place.write(f"run/{name}", mine := Path("mine.keras").read_bytes())
    run(edited(name="{epoch}.keras", epochs=2), "run")
    kept = [name for name in place.names("run") if "replaced-" in name]
    assert [place.read(f"run/{name}") for name in ["3.keras", *kept]] == [mine] * 3


@same_on_every_backend
def test_a_sweep_without_its_best_setting_has_another_best_file():
    def sweep(rates, setup):
        save = setup.checkpoint(save_best_only=True)
        for rate in rates:
            model = linear(0, keras.optimizers.SGD(rate))
            model.fit(X, Y, 8, 1, 0, [save], validation_data=(X, Y))

    run(functools.partial(sweep, (0.001, 0.1, 0.01)), "run")
    end_script(has_failed=False)
    shorter = functools.partial(sweep, (0.001, 0.01))
    assert run(shorter, "run") == run(shorter, "stock", STOCK)


@same_on_every_backend
def test_a_lost_index_costs_no_file_of_a_run_that_has_come_back():
    first, second = edited(name="{epoch}.keras"), edited(name="{epoch}.keras", loss="mae")
    for each in (first, second, first):
        run(each, "run")
    next(Path("run").glob("*.state/kerasx.json")).unlink()
    with pytest.warns(KerasxWarning, match="enough to go on"):
        assert run(first, "run")[0] == run(first, "stock", STOCK)[0]
    assert run(second, "run")[0] == run(second, "other", STOCK)[0]


@same_on_every_backend
def test_an_edit_that_dies_between_its_first_file_and_its_state_is_undone(monkeypatch):
    def fail(*arguments):
        raise Crash

    first = edited(name="{epoch}.keras")
    run(first, "run")
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "commit", fail)
        with pytest.raises(Crash):
            first_edited = edited(name="{epoch}.keras", loss="mae")
            run(lambda setup: first_edited(by_epoch(setup)), "run")
    assert run(first, "run")[0] == run(first, "stock", STOCK)[0]


def by_epoch(setup):
    setup.checkpoint = lambda name, **arguments: ModelCheckpoint(setup.folder / name, **arguments)
    return setup


@only_on("torch")
@pytest.mark.parametrize("batch", [6, 11])
def test_a_rate_that_a_callback_anneals_is_restored_and_is_no_edit(batch):
    class Anneal(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.layers[0].rate += 0.1

    def two_models(setup):
        shared = keras.layers.Dropout(0.1)
        for _ in range(2):
            model = keras.Sequential([keras.Input((4,)), shared, keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.fit(X[:32], Y[:32], 8, 2, 0, [Anneal(), setup.checkpoint(), setup.interrupter])
        return result_of(model)

    assert_drop_in(two_models, batch)


class Options(dict):
    __getattr__ = dict.__getitem__


def closed_file():
    with h5py.File("rows.h5", "w") as file:
        return file


@pytest.mark.parametrize(
    "make", [Options, closed_file, lambda: (np.timedelta64(1, "D"), Options())]
)
@same_on_every_backend
def test_a_value_that_can_t_be_described_is_left_out(make):
    class Holder(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            assert self.held is value

    holder = Holder()
    holder.held = value = make()
    assert linear().fit(X, Y, callbacks=[holder, ModelCheckpoint("run")], verbose=0).epoch == [0]
