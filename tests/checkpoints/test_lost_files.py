"""The Keras files follow from the record, and nothing is deleted before its time."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, _keras, checkpoints
from kerasx._resume import _keras_file
from kerasx._storage._writer import Writer
from kerasx.callbacks import ModelCheckpoint
from kerasx.checkpoints._runs import RunStore
from tests.cloud.runs import mostly_frozen, new_machine, run, size_of, stock
from tests.drop_in.scripts import files_in
from tests.support import (
    At,
    Crash,
    X,
    Y,
    crash,
    in_process,
    kill,
    linear,
    outcome,
    restart,
    same_on_every_backend,
    stop_at,
)

BEST = {"save_best_only": True}


def without_file(place):
    place.remove("run/best.keras")


def cut_short(place):
    place.write("run/best.keras", place.read("run/best.keras")[:-99])


@pytest.mark.parametrize(("harm", "fault"), [(without_file, "missing"), (cut_short, "damaged")])
def test_a_lost_best_file_is_named_and_written_again(place, command, capsys, harm, fault):
    run(url := place("run/best.keras"), None, epochs=5, **BEST)
    written = place.read("run/best.keras")
    harm(place)
    assert f"best.keras is {fault}" in command("verify", url, status=1)
    assert f"best.keras is {fault}" in command("show", url)
    new_machine()
    run(url, None, **BEST)
    assert f"best.keras was {fault}, and has been written again" in capsys.readouterr().out
    assert place.read("run/best.keras") == written
    assert "All checksums hold" in command("verify", url)
    assert command("show", url, "--json")["faults"] == []


@same_on_every_backend
def test_an_outdated_best_file_is_named_and_written_again(place, command):
    run(url := place("run/best.keras"), None, epochs=3, **BEST)
    earlier = place.read("run/best.keras")
    new_machine()
    run(url, None, epochs=5, **BEST)
    best = place.read("run/best.keras")
    place.write("run/best.keras", earlier)
    assert "best.keras is outdated" in command("verify", url, status=1)
    new_machine()
    run(url, None, **BEST)
    assert place.read("run/best.keras") == best != earlier


@pytest.mark.parametrize("own", ["mine.keras", "mine.h5"])
@same_on_every_backend
def test_a_user_s_own_model_under_the_name_is_copied_aside(place, command, own):
    run(url := place("run/best.keras"), None, epochs=5, **BEST)
    best = place.read("run/best.keras")
    linear(7).save(own)
    place.write("run/best.keras", mine := Path(own).read_bytes())
    assert "best.keras is replaced" in command("show", url)
    command("verify", url)
    new_machine()
    with pytest.warns(KerasxWarning, match="not the file that this run wrote.*replaced-"):
        run(url, None, **BEST)
    [aside] = [name for name in place.names("run") if "replaced-" in name]
    assert (place.read(f"run/{aside}"), place.read("run/best.keras")) == (mine, best)


@same_on_every_backend
def test_what_a_script_saves_between_its_fits_stays(place):
    model, url = linear(), place("run/best.keras")
    run(url, None, model=model, epochs=4, **BEST)
    linear(7).save("mine.keras")
    place.write("run/best.keras", mine := Path("mine.keras").read_bytes())
    run(url, None, model=model, initial_value_threshold=0, **BEST)
    assert place.read("run/best.keras") == mine


@same_on_every_backend
def test_a_best_file_whose_state_is_gone_too_is_named(place, command):
    run(url := place("run/best.keras"), None, epochs=5, **BEST)
    state = "best.keras.state/epoch-0004-step-00000008"
    for name in ("best.keras", f"{state}/state.json", f"{state}/arrays.safetensors"):
        place.remove(f"run/{name}")
    assert "best.keras is missing, and its state is gone" in command("verify", url, status=1)
    new_machine()
    with pytest.warns(KerasxWarning, match="best.keras is missing, and its state is gone"):
        run(url, None, **BEST)


@same_on_every_backend
def test_a_subclass_may_move_its_file_and_add_to_one_of_its_own(place, command):
    class Packing(ModelCheckpoint):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            (path := Path(self._get_file_path(epoch, None, logs))).rename(f"{path}.packed")
            with path.with_name("epochs.txt").open("a") as file:
                file.write(str(epoch))

    for epochs in (2, 4):
        new_machine()
        save = Packing(place("run/m.keras"), "loss")
        linear().fit(X, Y, epochs=epochs, callbacks=[save], verbose=0)
    assert [name for name in place.names("run") if "/" not in name] == [
        "epochs.txt",
        "m.keras.packed",
    ]
    assert place.read("run/epochs.txt") == b"0123"
    command("verify", place("run"))


@same_on_every_backend
def test_an_overwrite_of_two_checkpoints_counts_for_both_with_its_first_state(place, monkeypatch):
    def fit(seed, *others, **saving):
        new_machine()
        often = ModelCheckpoint(place("run/often.keras"), **saving)
        seldom = ModelCheckpoint(place("run/seldom.keras"), save_freq=5, **saving)
        (model := linear(seed)).fit(X, Y, 20, 3, 0, [often, seldom, *others])
        return outcome(model)

    def only_the_first(store, *arguments):
        return add(store, *arguments) if "often" in store.folder.name else crash()

    fit(0)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        add = RunStore.add
        patch.setattr(RunStore, "add", only_the_first)
        fit(1, resume="overwrite")
    assert checkpoints.current_epoch(place("run")) == 1
    (expected := linear(1)).fit(X, Y, 20, 3, 0)
    assert fit(1) == outcome(expected)


class Shrink(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        kernel = self.model.layers[1].kernel
        kernel.assign(kernel / 2)


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize(
    ("name", "saving"),
    [("m.keras", {}), ("m.weights.h5", {"save_weights_only": True}), ("m.h5", {})],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_large_file_comes_back_to_the_byte_from_a_state_that_hardly_grows(
    monkeypatch, name, saving, is_late
):
    """A later callback changes 1 MB of the weights, which the state must hold for the file."""
    monkeypatch.setattr(_keras_file, "_LARGE_MODEL", 0 if is_late else 1 << 30)
    run(f"run/{name}", None, Shrink(), model=(model := mostly_frozen()), epochs=2, **saving)
    written = Path("run", name).read_bytes()
    state = sum(n.stat().st_size for n in checkpoints.latest("run").path.rglob("*.*"))
    assert 1 << 20 < state - size_of(model) < 1.2 * (1 << 20)
    Path("run", name).unlink()
    restart()
    run(f"run/{name}", None, Shrink(), model=mostly_frozen(), epochs=2, **saving)
    assert Path("run", name).read_bytes() == written


@same_on_every_backend
def test_a_stop_within_an_epoch_leaves_a_file_that_is_no_fault(place, command):
    url = place("run/last.keras")
    run(url, None, stop_at(batch=5), max_to_keep=1)
    stock("stock/last.keras", stop_at(batch=5))
    assert files_in(place.pull("run")) == files_in(Path("stock"))
    command("verify", url)
    new_machine()
    assert run(url, None, max_to_keep=1) == stock("stock/last.keras")
    assert not [name for name in place.names("run") if "/kept/" in name or "replaced" in name]


@pytest.mark.parametrize("name", ["run/{epoch}.keras", "run/best.keras", "run"])
@same_on_every_backend
def test_an_overwritten_run_stays_until_the_new_one_has_saved(place, name):
    run(url := place(name), None, epochs=3)
    before = {
        each: place.read(f"run/{each}") for each in place.names("run") if "kerasx." not in each
    }
    new_machine()
    model, save = linear(1), ModelCheckpoint(url, resume="overwrite")
    with pytest.raises(Crash):
        model.fit(X, Y, 20, verbose=0, callbacks=[save, At(batch=1)])
    assert {each: place.read(f"run/{each}") for each in before} == before
    assert checkpoints.current_epoch(url) == 3

    assert model.fit(X, Y, 20, verbose=0, callbacks=[save]).epoch == [0]
    assert [each.epoch for each in checkpoints.list_checkpoints(url)] == [1]
    assert not [n for n in place.names("run") if "epoch-0003" in n or n.startswith("3.")]


@same_on_every_backend
def test_an_overwrite_that_saved_nothing_can_be_called_off(place):
    run(url := place("run/best.keras"), None, epochs=3, **BEST)
    new_machine()
    with pytest.raises(Crash):
        run(url, None, At(batch=1), resume="overwrite", **BEST)
    new_machine()
    assert run(url, None, **BEST) == stock("stock/best.keras", **BEST)
    assert files_in(place.pull("run")) == files_in(Path("stock"))


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("saving", [{"save_freq": 2}, {"save_freq": 3}, {"every_n_epochs": 3}])
@pytest.mark.parametrize("save_best_only", [False, True])
def test_a_value_is_judged_whenever_it_is_measured(saving, save_best_only):
    def fit(save):
        (model := linear()).fit(X, Y, 20, 6, 0, [save], validation_data=(X, 0.3 * Y))
        return model.history.history["val_loss"]

    losses = fit(keras.callbacks.ModelCheckpoint("stock/m.keras", save_best_only=True))
    fit(save := ModelCheckpoint("run/m.keras", save_best_only=save_best_only, **saving))
    assert (checkpoints.best("run").epoch, save.best) == (np.argmin(losses) + 1, min(losses))
    assert checkpoints.best("run").epoch % 3
    assert (files_in(Path("run")) == files_in(Path("stock"))) == save_best_only


@same_on_every_backend
def test_a_file_in_a_state_s_folder_outlives_the_state(place):
    run(url := place("run"), None, epochs=1)
    place.write("run/epoch-0001-step-00000002/export.onnx", b"mine")
    new_machine()
    run(url, None)
    [left] = [name for name in place.names("run") if name.startswith("epoch-0001")]
    assert place.read(f"run/{left}") == b"mine"


def take_the_folder(folder):
    os.chdir(folder)
    shutil.rmtree("run")
    run("run/m.keras", None, epochs=1, metadata="new")


@pytest.mark.parametrize("name", ["run/m.keras", "run/m.keras.state"])
@same_on_every_backend
def test_a_process_whose_folder_was_deleted_leaves_the_new_run_alone(tmp_path, name):
    def start_anew():
        Writer.settle()
        assert in_process(take_the_folder, tmp_path) == 0
        files.update(files_in(Path("run")))

    files = {}
    with pytest.raises(checkpoints.CheckpointError, match="taken over or deleted"):
        run(name, None, At(start_anew, epoch=2), metadata="old")
    assert [(n.metadata, n.epoch) for n in checkpoints.list_checkpoints("run")] == [("new", 1)]
    assert files_in(Path("run")) == files


def press_ctrl_c_twice_during_the_write(folder):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    write, count, _keras_file._LARGE_MODEL = _keras.SavedModelParts.write, iter(range(9)), 0

    def slow_write(*arguments):
        if next(count) == 2:
            for _ in range(3):
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
        write(*arguments)

    _keras.SavedModelParts.write = slow_write
    wait = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: Path().stat())
    try:
        run("run/best.keras", None, wait, **BEST)
    except KeyboardInterrupt:
        Writer.settle()
        kill()


@same_on_every_backend
def test_ctrl_c_during_the_write_does_not_let_the_state_overtake_the_file(tmp_path):
    assert in_process(press_ctrl_c_twice_during_the_write, tmp_path) != 0
    stock("stock/best.keras", **BEST)
    assert checkpoints.best("run").epoch == 4
    assert files_in(Path("run")) == files_in(Path("stock"))


def test_a_failed_write_is_raised_though_a_callback_swallows_it(monkeypatch):
    def fail_once(*arguments):
        monkeypatch.undo()
        time.sleep(0.1)
        raise OSError("Input/output error")

    monkeypatch.setattr(_keras_file, "_LARGE_MODEL", 0)
    monkeypatch.setattr(_keras.SavedModelParts, "write", fail_once)
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.path.exists("m"))  # noqa: PTH110
    with pytest.raises(OSError, match="Input/output"):
        run(Path("m.keras").absolute(), None, look)


def fill_the_disk_under_the_file(folder, name, is_late):
    import resource

    def shrink():
        Writer.settle()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    _keras_file._LARGE_MODEL = 0 if is_late else 1 << 30
    saving = {"save_weights_only": name.endswith(".weights.h5")}
    try:
        run(folder / name, None, At(shrink, epoch=1), model=mostly_frozen(), **saving)
    except OSError:
        os._exit(3)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("is_late", [False, True])
@same_on_every_backend
def test_a_full_disk_under_the_keras_file_is_an_os_error(tmp_path, command, name, is_late):
    assert in_process(fill_the_disk_under_the_file, tmp_path / "run", name, is_late) == 3
    assert "in 1 state" in command("verify", "run")
