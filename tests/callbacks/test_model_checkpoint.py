"""The arguments of ModelCheckpoint, and the files that it writes."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.support import (
    VALIDATION,
    At,
    Crash,
    Scripted,
    X,
    Y,
    batches,
    files_under,
    linear,
    names_in,
    outcome,
    same_on_every_backend,
    train,
)

SCORES = [0.5, 0.1, 0.8, 0.3, 0.9, 0.7]
BY_SCORE = {"monitor": "score", "mode": "min"}


def keras_files(folder):
    paths = [*Path(folder).rglob("*.keras"), *Path(folder).rglob("*.h5")]
    return sorted(str(path.relative_to(folder)) for path in paths)


def saved_epochs(path):
    return [checkpoint.epoch for checkpoint in checkpoints.list_checkpoints(path)]


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize(
    ("name", "arguments", "steps_per_execution"),
    [
        ("m-{epoch:02d}-{val_loss:.3f}.keras", {}, 1),
        ("{epoch}/w.weights.h5", {"save_weights_only": True, "save_best_only": True}, 1),
        ("legacy-{epoch}.h5", {"monitor": "val_mae", "save_best_only": True}, 1),
        (
            "{epoch}.keras",
            {"monitor": "score", "mode": "max", "save_best_only": True}
            | {"initial_value_threshold": 0.6},
            1,
        ),
        ("{epoch}-{batch}.weights.h5", {"save_weights_only": True, "save_freq": 3}, 1),
        ("{epoch}-{batch}.weights.h5", {"save_weights_only": True, "save_freq": 3}, 2),
    ],
)
def test_the_files_are_those_of_keras(name, arguments, steps_per_execution):
    stock = keras.callbacks.ModelCheckpoint(f"stock/{name}", **arguments)
    ours = ModelCheckpoint(f"ours/{name}", **arguments)
    model = linear(metrics=["mae"], steps_per_execution=steps_per_execution)
    callbacks = [Scripted(SCORES), stock, ours]
    model.fit(X, Y, 8, epochs=5, validation_data=VALIDATION, callbacks=callbacks, verbose=0)

    assert keras_files("ours") == keras_files("stock") != []
    if arguments.get("save_best_only"):
        assert ours.best == stock.best
    for file in keras_files("ours"):
        weights = []
        for folder in ("stock", "ours"):
            if arguments.get("save_weights_only"):
                model.load_weights(f"{folder}/{file}")
            else:
                model = keras.models.load_model(f"{folder}/{file}", compile=False)
            weights.append(model.get_weights())
        np.testing.assert_equal(*weights)


@same_on_every_backend
def test_a_failed_write_leaves_the_file_before_it():
    model = linear()
    train(model, "run/m.keras", epochs=1)
    before = files_under("run")

    def save_half(path):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    model.save = save_half
    with pytest.raises(OSError, match="No space"):
        train(model, "run/m.keras", epochs=2)
    after = files_under("run")
    assert after.keys() == before.keys()
    assert after[Path("run/m.keras")] == before[Path("run/m.keras")]


def test_the_best_value_outlives_a_restart(capsys):
    saving = {**BY_SCORE, "save_best_only": True, "verbose": 1}
    train(linear(), "run/best.keras", before=[Scripted(SCORES)], saving=saving, epochs=2)
    best = Path("run/best.keras").read_bytes()
    train(linear(), "run/best.keras", before=[Scripted(SCORES)], saving=saving, epochs=6)
    assert Path("run/best.keras").read_bytes() == best
    assert checkpoints.best("run").logs["score"] == 0.1
    assert saved_epochs("run/best.keras") == [2, 5, 6]
    with pytest.warns(KerasxWarning, match="not the best model in that file"):
        assert checkpoints.restore(linear(), "run/best.keras").epoch == 6
    printed = capsys.readouterr().out
    assert "Epoch 2: score improved from 0.50000 to 0.10000, saving model to" in printed
    assert "Epoch 3: score did not improve from 0.10000" in printed


@same_on_every_backend
def test_nan_is_never_the_best():
    train(linear(), before=[Scripted([float("nan"), 2.0, 3.0])], saving=BY_SCORE)
    assert checkpoints.best("run").epoch == 2


@same_on_every_backend
def test_a_changed_monitor_starts_a_new_best():
    train(linear(), before=[Scripted(SCORES)], saving=BY_SCORE, epochs=2)
    with pytest.warns(KerasxWarning, match="kept the best by score"):
        train(linear(), before=[Scripted(SCORES)], saving={**BY_SCORE, "mode": "max"}, epochs=4)
    assert checkpoints.best("run").epoch == 3


@same_on_every_backend
def test_max_to_keep_prunes_only_its_own_files():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    saving = {**BY_SCORE, "max_to_keep": 1, "save_weights_only": True}
    for epochs in (3, 6):
        train(
            linear(),
            "run/{epoch}.weights.h5",
            before=[Scripted(SCORES)],
            saving=saving,
            epochs=epochs,
        )
        shutil.copy("run/2.weights.h5", "run/99.weights.h5")
    assert keras_files("run") == ["2.weights.h5", "6.weights.h5", "99.weights.h5"]
    assert saved_epochs("run") == [2, 6]
    assert Path("run/notes.txt").read_text() == "mine"


@same_on_every_backend
def test_every_n_epochs_counts_from_the_start_of_the_run():
    for epochs in (2, 12):
        train(linear(), "run/{epoch:02d}.keras", saving={"every_n_epochs": 5}, epochs=epochs)
    assert keras_files("run") == ["05.keras", "10.keras"]
    assert saved_epochs("run") == [10, 12]


@same_on_every_backend
def test_resume_false_refuses_a_run_and_overwrite_replaces_it():
    filepath = "run/{epoch}.keras"
    train(linear(), filepath, saving={"resume": False})
    Path("run/mine.keras").write_text("mine")
    before = files_under("run")
    with pytest.raises(checkpoints.CheckpointError, match="already holds a run"):
        train(linear(), filepath, saving={"resume": False})
    assert files_under("run") == before
    assert train(linear(), filepath, saving={"resume": "overwrite"}, epochs=1).epoch == [0]
    assert keras_files("run") == ["1.keras", "mine.keras"]
    assert saved_epochs("run") == [1]


@same_on_every_backend
def test_metadata_is_kept_and_a_change_is_named():
    metadata = {
        "note": "007 é",
        "data": Path("a/b"),
        "sizes": (1, np.int64(2)),
        "net": {"depth": 2},
    }
    for epochs in (1, 2):
        train(linear(), saving={"metadata": metadata}, epochs=epochs)
    assert checkpoints.latest("run").metadata == {**metadata, "data": "a/b", "sizes": [1, 2]}
    with pytest.warns(KerasxWarning, match=r"metadata\['net'\]\['depth'\] was 2 and is now 3"):
        train(linear(), saving={"metadata": {**metadata, "net": {"depth": 3}}})


def test_several_checkpoints_agree_on_one_resume():
    def fit(folder, *crash, epochs=6):
        model, data = linear(), batches()
        callbacks = [
            Scripted(SCORES),
            Scripted([0.1, 0.2, 0.9, 0.3, 0.3, 0.3], "gain"),
            ModelCheckpoint(f"{folder}/low.keras", save_best_only=True, track=[data], **BY_SCORE),
            ModelCheckpoint(f"{folder}/high.keras", "gain", save_best_only=True, mode="max"),
            ModelCheckpoint(f"{folder}/{{epoch}}.keras", "score", mode="min", every_n_epochs=2),
            *crash,
        ]
        model.fit(data, epochs=epochs, callbacks=callbacks, verbose=0)
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", At(epoch=3))
    # As if the kill had come between the two stores' commits.
    shutil.rmtree(checkpoints.latest("run/high.keras").path)
    assert fit("run") == fit("whole")
    assert checkpoints.best("run/low.keras").epoch == 2
    assert checkpoints.best("run", "gain").epoch == 3
    with pytest.raises(ValueError, match=r"`monitor` must be one of \['gain', 'score'\]"):
        checkpoints.best("run")


@pytest.mark.parametrize("name", ["états", "cp [{epoch:02d}] é.keras"])
@same_on_every_backend
def test_awkward_paths_and_a_moved_run(name):
    first, moved = Path("my run [1] (é)"), Path("moved [*]")
    train(linear(), first / name, epochs=2, saving={"max_to_keep": 1})
    first.rename(moved)
    assert checkpoints.current_epoch(moved) == checkpoints.current_epoch(moved / name) == 2
    assert train(linear(), moved / name, saving={"max_to_keep": 1}).epoch == [0, 1, 2]
    assert names_in(moved, "*.keras") in ([], ["cp [03] é.keras"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filepath": None}, "filepath=None"),
        ({"filepath": Path("s3://bucket/run")}, "lost a slash"),
        ({"filepath": "s3://bucket//run"}, "no part that is empty"),
        ({"filepath": "cache::s3://bucket/run"}, "one protocol"),
        ({"filepath": "sftp://me:hunter2@host/run"}, "no password.*starts with sftp://$"),
        ({"storage_options": "anon"}, "must be a dict"),
        ({"upload_deadline": 0}, "upload_deadline=0"),
        ({"filepath": "cp-{epoch}.ckpt"}, "must end in `.keras`"),
        ({"filepath": "cp-{epoch.keras"}, "bad placeholder"),
        ({"filepath": "m.keras", "save_weights_only": True}, "must end in `.weights.h5`"),
        ({"save_freq": 0}, "save_freq=0"),
        ({"save_freq": "batch"}, "save_freq='batch'"),
        ({"save_freq": 5, "every_n_epochs": 2}, "every_n_epochs=2"),
        ({"every_n_epochs": 1.5}, "every_n_epochs=1.5"),
        ({"every_seconds": -1}, "every_seconds=-1"),
        ({"max_to_keep": 0}, "max_to_keep=0"),
        ({"resume": "yes"}, "resume='yes'"),
        ({"initial_value_threshold": "0.5"}, "initial_value_threshold='0.5'"),
        ({"metadata": {"f": print}}, "`metadata` must be JSON"),
        ({"ignore": keras.callbacks.EarlyStopping()}, "`ignore` must be a list"),
        ({"track": [X]}, "state_dict.*ndarray"),
        ({"track": keras.callbacks.EarlyStopping()}, "must be a list"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ModelCheckpoint(**{"filepath": "run", **arguments})


class Unsaveable(Scripted):
    def state_dict(self):
        return {"inner": [object()]}


@same_on_every_backend
def test_bad_setups_fail_before_training_and_leave_nothing():
    model, odd = linear(), Unsaveable([])
    Path("file").touch()
    for callbacks, message in [
        (
            [odd, ModelCheckpoint("run", track=[odd])],
            r"state_dict\(\)\['inner'\]\[0\] of type object",
        ),
        ([ModelCheckpoint("run"), ModelCheckpoint("./run")], "a `filepath` of its own"),
        ([ModelCheckpoint("a"), ModelCheckpoint("b", resume=False)], "the same `resume`"),
        ([ModelCheckpoint("file")], "is a file"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.fit(X, Y, callbacks=[*callbacks, At(batch=1)], verbose=0)
    assert names_in(".") == ["file"]
