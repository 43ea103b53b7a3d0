import contextlib
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest

import kerasx
from kerasx import checkpoints
from kerasx.callbacks import ModelCheckpoint, StopAt
from kerasx.checkpoints._saved_run import one_run
from kerasx.cli._curves import Curves
from tests.cli.runs import NOTE, fit
from tests.support import (
    ROOT,
    TERMINATED,
    At,
    Crash,
    files_under,
    in_process,
    kill,
    linear,
    names_in,
    same_on_every_backend,
    stop_at,
)
from tests.tuning.searches import search

pytestmark = pytest.mark.exhaustive


def test_a_restarted_run_by_any_of_its_names(command):
    last = ModelCheckpoint("run/last.weights.h5", monitor="loss", save_weights_only=True)
    with pytest.raises(Crash):
        fit("run/best.keras", last, At(batch=8))
    assert command("show", "run", "--json")["status"] == "interrupted"
    history = fit("run/best.keras", last).history.history
    before = files_under("run")
    for path in ("run", "run/", "run/best.keras", "run/best.keras.state", "."):
        facts = command("show", path, "--json")
        assert [facts[n] for n in ("status", "epoch", "step", "restarts")] == ["finished", 4, 12, 1]
        assert facts["best"]["value"] == min(history["val_loss"])
        assert facts["best"]["epoch"] == np.argmin(history["val_loss"]) + 1
        assert (facts["metadata"], facts["backend"]) == ({"note": NOTE}, keras.backend.backend())
        assert checkpoints.history(path) == history
    state = facts["checkpoints"][-1]
    assert state["bytes"] == Path(state["path"], "arrays.safetensors").stat().st_size
    text = command("show", "run")
    assert "epoch 4 of 4, step 12" in text and "1, at step 6" in text
    assert "note=[bold]$x$ \\x1b[31mé" in text
    assert files_under("run") == before


def stopped_by_a_signal():
    fit("signal", At(lambda: kill(signal.SIGTERM), batch=4))


def test_each_status_in_a_folder_of_runs(command):
    seen = []
    fit(
        "early",
        stop_at(epoch=2),
        At(lambda: seen.append(command("show", "early", "--json")), epoch=1),
    )
    assert seen[0]["status"] == "running"
    fit("budget/best.keras", StopAt(steps=6))
    fit("budget/within.keras", StopAt(steps=4))
    fit("time", kerasx.addons.callbacks.TimeStopping(0))
    with pytest.raises(Crash):
        fit("unsaved", At(batch=1))
    with pytest.raises(Crash):
        fit("second phase", At(batch=4), epochs=1, phases=2)
    assert in_process(stopped_by_a_signal) == TERMINATED
    assert {each["path"]: each["status"] for each in command("show", ".", "--json")} == {
        "budget/best.keras.state": "paused",
        "budget/within.keras.state": "paused",
        "early": "finished",
        "second phase": "interrupted",
        "signal": "paused",
        "time": "paused",
        "unsaved": "interrupted",
    }
    assert len(command("show", ".").splitlines()) == 8
    assert "holds 7 runs" in command("rewind", ".", "--epoch", 1, status=2)


def test_a_search_has_a_row_for_each_trial(command):
    tuner = search("searches")
    with contextlib.chdir("searches"):
        rows = command("show", tuner.project_name, "--json")
    for row, trial in zip(rows, tuner.oracle.trials.values(), strict=True):
        assert (row["status"], row["best"]["value"]) == ("finished", trial.score)
        assert row["hyperparameters"] == trial.hyperparameters.values
    assert command("show", "searches").count("rate=") == 2
    Path(tuner.get_trial_dir("1"), "trial.json").write_text("{")
    assert "trial.json is not the JSON" in command("verify", ".", status=1)
    with warnings.catch_warnings(action="default"):
        text = command("show", ".")
    assert text.count("rate=") == 1 and "Passing over a trial" in text


@same_on_every_backend
@pytest.mark.parametrize("library", [kerasx.tuning, keras_tuner], ids=["kerasx", "keras-tuner"])
def test_a_search_is_ranked_and_drawn_with_the_epochs_of_hyperband(library, command):
    tuner = search("searches", kind="Hyperband", library=library)
    best = tuner.oracle.get_best_trials(99)
    rows = sorted(command("show", "searches", "--json"), key=lambda each: each["rank"])
    assert [each["best"]["value"] for each in rows] == [each.score for each in best]
    for row in rows:
        first, last = (row["hyperparameters"][f"tuner/{n}"] for n in ("initial_epoch", "epochs"))
        assert first < row["best"]["epoch"] <= last and row["best"]["monitor"] == "val_loss"
        assert row["epoch"] == (None if library is keras_tuner else last)
    assert any(each["hyperparameters"]["tuner/initial_epoch"] for each in rows)
    line = command("show", "searches").splitlines()[1]
    assert line.startswith("1 (best)") and f"trial_{best[0].trial_id}" in line
    plot = command("plot", "searches")
    assert "val_loss by rate" in plot
    assert (f"trial_{best[0].trial_id}: val_loss" in plot) == (library is not keras_tuner)
    command("plot", "searches", "-o", "search.svg")
    assert "val_loss by rate" in Path("search.svg").read_text()


def test_a_copy_is_another_run_and_a_link_is_not(command):
    fit(epochs=2)
    shutil.copytree("run", "backup")
    Path("latest").symlink_to("run")
    assert [each["path"] for each in command("show", ".", "--json")] == ["backup", "run"]
    assert "holds 2 runs" in command("rewind", ".", "--epoch=1", status=2)


def test_curves_have_their_phases_restarts_best_and_sparse_validations(command):
    with pytest.raises(Crash):
        fit("$run$", At(batch=17), phases=2, validation_freq=[1, 4])
    history = fit("$run$", phases=2, validation_freq=[1, 4]).history.history
    curves = Curves.of(one_run(Path("$run$")))
    assert curves.logs["loss"][0] == list(range(1, 9))
    first = checkpoints.history("$run$", phase=1)
    assert curves.logs["val_loss"] == ([1, 4, 5, 8], first["val_loss"] + history["val_loss"])
    assert (curves.restarts, curves.new_phases) == ([5], [4])
    assert curves.best["val_loss"] in zip(*curves.logs["val_loss"], strict=True)
    with pytest.raises(ValueError, match=r"at most 2.*phase=3"):
        checkpoints.history("$run$", phase=3)

    fit("_other", epochs=1)
    text = command("plot", "$run$", "_other")
    assert all(each in text for each in ("$run$: val_loss", "restart", "★")) and "\x1b" not in text
    command("plot", ".", "-o", "curves.svg")
    assert all(n in Path("curves.svg").read_text() for n in ("$run$: val_loss", "_other: loss"))
    command("plot", "_other", "-m", "val_loss", "-o", "curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "must be one of loss" in command("plot", "_other", "-m", "accuracy", status=2)
    assert "must end in" in command("plot", "_other", "-o", "curves.txt", status=2)


@pytest.mark.parametrize("name", names_in(ROOT / "tests/fixtures", "format-*"))
def test_every_format(name, command):
    shutil.copytree(ROOT / "tests/fixtures" / name, "runs")
    path = "runs/tracked" if "within" in name else "runs/bucket" if "phases" in name else "runs"
    facts, latest = command("show", path, "--json"), checkpoints.latest(path)
    assert (facts["epoch"], facts["step"]) == (latest.epoch, latest.step)
    assert len(checkpoints.history(path)["loss"]) == latest.epoch
    assert "All checksums hold" in command("verify", "runs")
    assert "loss by epoch" in command("plot", path)


@pytest.mark.parametrize("verb", ["show", "plot", "verify"])
def test_a_wrong_path_gets_one_line(verb, command):
    Path("empty").mkdir()
    Path("notes.txt").touch()
    for path in ("missing", "missing/best.keras", "empty", "notes.txt", "a{b.keras", "s3:/x", ""):
        [line] = command(verb, path, status=2).splitlines()
        assert line.startswith("kerasx: error: ")
    assert names_in(".") == ["empty", "notes.txt"]


@pytest.mark.filterwarnings("default::kerasx.KerasxWarning")
def test_verify_names_each_damaged_file_and_the_others_get_past_them(command):
    fit(epochs=2)
    files = {path: content for path, content in files_under("run").items() if content}
    assert len(files) == 7
    for path, content in files.items():
        middle = len(content) // 2
        for damaged in (content[:middle], content[:middle] + b"\x01\x02" + content[middle + 2 :]):
            path.write_bytes(damaged)
            [line] = command("verify", "run", status=1).splitlines()
            assert str(path) in line
            assert command("show", "run") and command("plot", "run")
        path.write_bytes(content)
    for path in Path("run").rglob("state.json"):
        path.write_text("[]")
    assert "Every saved state is damaged" in command("show", "run", status=2)


def test_reading_imports_no_keras_and_the_command_is_installed():
    fit(epochs=1)
    script = """
import sys, kerasx.cli
for arguments in (["show"], ["verify"], ["plot", "-o", "a.svg"], ["rewind", "--epoch=1"]):
    assert kerasx.cli.main([*arguments, "run"]) == 0
assert kerasx.checkpoints.history("run") and kerasx.checkpoints.best("run")
assert kerasx.checkpoints.current_epoch("nowhere") == 0
assert not {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    for start in ([Path(sys.executable).with_name("kerasx")], [sys.executable, "-m", "kerasx"]):
        for verb, expected in (("show", b"[31m\\xe9"), ("plot", b"val_loss")):
            assert expected in subprocess.check_output([*start, verb, "run"], env=environment)


def test_notebooks_get_tables_of_text():
    fit("<b>", epochs=1)
    html = checkpoints.list_checkpoints("<b>")._repr_html_()
    assert "<th>val_loss</th>" in html and "&lt;b&gt;" in html
    assert checkpoints.latest("<b>")._repr_html_() == html
    html = kerasx.freeze(linear(), "(?<!x)dense")._repr_html_()
    assert "<td>(?&lt;!x)dense</td><td>1</td>" in html and "0 of 5 parameters" in html
