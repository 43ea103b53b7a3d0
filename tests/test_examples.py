"""Each example's quick run, killed and run again, learns its task and ends with the same bits."""

import importlib
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx._storage import _format
from kerasx.checkpoints import latest
from kerasx.checkpoints._runs import RunStore
from tests.events import all_steps
from tests.support import ROOT, in_process, kill

EXAMPLES = ROOT / "examples"


def run(script, *arguments, killed=False, output="my {runs}"):
    write_state = _format.write_state
    if killed:
        _format.write_state = lambda *given: (write_state(*given), kill())
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [script, "--quick", "--output", output, *arguments]
    with Path("printed").open("w", encoding="utf-8") as sys.stdout:
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    sys.stdout = sys.__stdout__


def printed():
    return Path("printed").read_text("utf-8")


def last_arrays(output):
    """The weights and the optimizers' variables that each of the example's stores ends with."""
    stores = map(RunStore, sorted(each.parent for each in Path(output).rglob("kerasx.json")))
    found = [_format.State.open(each.states()[-1]).read_arrays() for each in stores]
    return [{n: each[n] for n in each if n.startswith(("model/", "optimizers/"))} for each in found]


def kill_and_resume(*command):
    """Returns the numbers in the example's last line."""
    assert in_process(run, *command, output="whole") == 0
    assert in_process(run, *command, killed=True) == -signal.SIGKILL
    assert in_process(run, *command) == 0
    assert "Resuming from" in printed() and "Not restored" not in printed()
    whole = last_arrays("whole")
    assert whole and all(whole)
    np.testing.assert_equal(last_arrays("my {runs}"), whole)
    return list(map(float, re.findall(r"\d+\.\d+", printed().splitlines()[-1])))


def files(pattern):
    return sorted(path.name for path in Path("my {runs}").glob(pattern))


@pytest.mark.lengthy  # CI runs `make demo`.
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_demo_ends_with_the_bits_of_stock_keras():
    assert (EXAMPLES / "quickstart.py").read_text("utf-8").count("kerasx") == 1
    command = [sys.executable, EXAMPLES / "demo.py"]
    printed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    assert "Resuming from" in printed and "Not restored" not in printed
    assert printed.endswith("The same bits.\n")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_resumable_classifier():
    top_1, top_3 = kill_and_resume("resumable_classifier")
    assert top_3 > top_1 > 60
    model = keras.models.model_from_json(Path("my {runs}/architecture.json").read_text())
    model.load_weights("my {runs}/model.weights.h5")
    assert files("model.keras") and files("result.png")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_mixed_precision_detector():
    options = "--precision", "mixed_float16", "--keep", "2"
    _, overlap = kill_and_resume("mixed_precision_detector", *options)
    assert overlap > 0.2, "an untrained detector's boxes are empty"
    assert files("checkpoints/epoch-*") == ["epoch-0005-step-00000028", "epoch-0006-step-00000032"]
    assert files("models/*.keras") == [f"epoch-00{n}.keras" for n in (2, 4, 6)]
    assert files("result.png")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_image_reconstruction():
    [psnr] = kill_and_resume("image_reconstruction", "--note", "first")
    assert psnr > 14, "a grey picture has about 9 dB"
    assert files("camera/*_first/cp-0*") == ["cp-005.weights.h5", "cp-010.weights.h5"]
    [first] = Path("my {runs}/camera").iterdir()
    assert in_process(run, "image_reconstruction", "--start-from", str(first), "--epochs", "1") == 0
    errors = [latest(folder).logs["error"] for folder in Path("my {runs}/camera").iterdir()]
    assert max(errors) < 1.5 * min(errors)
    assert len(files("camera/*/arguments.json")) == len(files("camera/*/result.png")) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_monitored_classifier():
    accuracy, _ = kill_and_resume("monitored_classifier")
    assert accuracy > 0.6
    assert len(files("best_*.weights.h5")) == 2 and files("result.png")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_glyph_triplets():
    assert in_process(run, "glyph_triplets", "--mode", "classifier") == 0
    shutil.copytree("my {runs}", "whole")
    _, map_at_r = kill_and_resume("glyph_triplets", "--mode", "triplet")
    assert map_at_r > 0.7, "an untrained encoder has 0.66"
    assert len(files("triplet/encoder*.weights.h5")) == 4 and len(files("*/result.png")) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_fine_tuning():
    assert min(kill_and_resume("fine_tuning")) > 30
    states = {each.name: latest(each) for each in Path("my {runs}").glob("*-0")}
    assert len(states) == 3
    saved = {n: _format.State.open(each.path).content["model"] for n, each in states.items()}
    assert [len(saved[n]["trainable_variables"]) for n in sorted(saved)] == [12, 2, 12]
    assert min(saved["in_stages-0"]["updates"]["factors"].values()) == pytest.approx(0.4**5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tune():
    def scores(**options):
        assert in_process(run, "tune", **options) == 0
        return list(map(float, re.findall(r"Score: (.+)", printed())))

    whole = scores(output="whole")
    assert len(whole) == 2 and min(whole) > 0.6, "an untrained encoder has about 0.4"
    for _ in range(2):  # The first kill comes in the pretraining, and the second in a trial.
        assert in_process(run, "tune", killed=True) == -signal.SIGKILL
    assert scores() == whole


def train_with_tensorboard(*arguments):
    runpy.run_path(str(EXAMPLES / "tensorboard_restart.py"))["train"](*arguments)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tensorboard_restart():
    steps = {}
    for library in ("keras", "kerasx"):
        codes = [in_process(train_with_tensorboard, library, Path(library), n) for n in (5, None)]
        assert codes == [-signal.SIGKILL, 0]
        steps[library] = all_steps(f"{library}/logs/train")["batch_loss"]
    assert steps["keras"] != sorted(steps["keras"])
    assert steps["kerasx"] == list(range(5, 12 * 57, 5))


@pytest.fixture
def read_settings(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def read(text, encoding="utf-8"):
        Path("settings.ini").write_bytes(text.encode(encoding))
        return importlib.import_module("glyph_settings").read(Path("settings.ini"))

    return read


INI = (EXAMPLES / "glyph_triplets.ini").read_text("utf-8")


def test_the_ini_file_reads_the_same_however_it_is_saved(read_settings):
    clean = read_settings(INI)
    assert clean["triplet"]["frozen"] == ["conv1$", "norm1$"]
    messy = INI.replace("norm1$", "norm1$ , ").replace("\nmargin =", "\n  margin\t=  ")
    assert read_settings("\ufeff" + messy.replace("\n", " \r\n")) == clean
    braces = read_settings(INI.replace("conv1$", r"conv\d{1,2}"))
    assert braces["triplet"]["frozen"][0] == r"conv\d{1,2}"
    with pytest.raises(ValueError, match="UTF-8"):
        read_settings(INI, "utf-16")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("margin = ", "margin = x", r"\[triplet\] margin must be a number above 0.*'x0"),
        ("cycles = ", "cycles = -", r"\[triplet\] cycles must be a whole number"),
        ("conv1$", "conv(", r"\[triplet\] frozen must be a regex"),
        ("max_step", "max_steps", r"\[classifier\] max_steps is no setting"),
        ("batch_size", "# batch_size", r"\[classifier\] batch_size is missing"),
        ("boundaries = ", "boundaries = 1, ", r"\[classifier\] boundaries must rise"),
    ],
)
def test_a_bad_value_names_its_section_and_key(read_settings, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_settings(INI.replace(old, new, 1))
