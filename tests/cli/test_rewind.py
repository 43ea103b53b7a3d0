from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.cli.runs import fit
from tests.drop_in.scripts import files_in
from tests.support import At, names_in, outcome

pytestmark = pytest.mark.exhaustive


def contents(place):
    return {name: place.read(f"run/{name}") for name in place.names("run") if "lock" not in name}


def test_the_next_start_goes_on_from_there_as_if_nothing_had_come_after(place, command):
    def script(folder, *last, **arguments):
        each_epoch = ModelCheckpoint(place(f"{folder}/{{epoch}}.keras"), max_to_keep=9)
        saving = {"max_to_keep": 9}
        return fit(
            f"{folder}/best.keras", each_epoch, *last, saving=saving, rate=0.005, **arguments
        )

    def refused():
        assert "is going" in command("rewind", run, "--epoch", 1, status=2)

    whole, run = script("whole"), place("run")
    script("early", epochs=2)
    script("run", At(refused, epoch=2))
    before, logs = contents(place), checkpoints.history(run)
    assert "keeps: epoch 1, epoch 2, epoch 3, epoch 4" in command(
        "rewind", run, "--epoch=7", status=2
    )
    assert "aside" not in command("rewind", run, "--epoch=4")
    assert "Set run 1 aside" in command("rewind", f"{run}/best.keras", "--epoch=2")
    kept = {each for name, each in before.items() if not name.endswith("kerasx.json")}
    assert set(contents(place).values()) >= kept
    assert files_in(place.pull("run")) == files_in(place.pull("early"))
    assert names_in("run", "*.keras") == ["1.keras", "2.keras", "best.keras"]
    assert checkpoints.history(run) == {name: each[:2] for name, each in logs.items()}
    assert command("show", run, "--json")["best"]["value"] == min(logs["val_loss"][:2])
    aside, _ = command("show", run, "--json")["rewinds"]
    assert checkpoints.latest(aside).epoch == 4
    command("verify", run)

    resumed = script("run")
    assert outcome(resumed) == outcome(whole)
    assert Path("run.csv").read_text() == Path("whole.csv").read_text()
    assert files_in(place.pull("run")) == files_in(place.pull("whole"))
    assert checkpoints.latest(aside).epoch == 4


def test_back_to_the_best_before_it_diverged_keeps_the_best_file(place, command):
    diverged, run = fit(rate=0.9, epochs=5).history.history["val_loss"], place("run")
    best, saved = checkpoints.best(run), place.read("run/best.keras")
    assert best.epoch < 4
    command("rewind", run, "--epoch", best.epoch)
    assert place.read("run/best.keras") == saved
    model = fit(rate=0.01, epochs=5, saving={"force_learning_rate": True})
    losses = model.history.history["val_loss"]
    assert losses[: best.epoch] == diverged[: best.epoch] and losses != diverged
    assert model.optimizer.learning_rate.numpy() == np.float32(0.01)
    assert command("show", run, "--json")["status"] == "finished"


def test_back_to_the_end_of_an_earlier_phase(place, command):
    whole, run = fit("whole/best.keras", epochs=2, phases=2), place("run")
    fit(epochs=2, phases=2)
    command("rewind", run, "--epoch=2", "--phase=1")
    facts = command("show", run, "--json")
    assert (facts["step"], facts["status"]) == (6, "paused")
    first = fit("first/best.keras", epochs=2)
    kept, expected = (
        keras.models.load_model(place.pull(n) / "best.keras") for n in ("run", "first")
    )
    np.testing.assert_equal(kept.get_weights(), expected.get_weights())
    assert checkpoints.history(run) == first.history.history
    assert outcome(fit(epochs=2, phases=2)) == outcome(whole)
    assert Path("run.csv").read_text() == Path("whole.csv").read_text()


def test_a_notebook_cell_that_is_run_again_goes_on_from_the_rewind(place, command, monkeypatch):
    whole = fit(saving={"max_to_keep": 9})
    monkeypatch.setattr("tests.cli.runs.restart", lambda: None)
    command("rewind", place("run"), "--epoch=1")
    assert outcome(fit(saving={"max_to_keep": 9})) == outcome(whole)
    assert len(command("show", place("run"), "--json")["phases"]) == 1


def test_a_damaged_state_is_refused_and_nothing_moves(place, command):
    fit(epochs=2)
    place.write("run/best.keras.state/epoch-0001-step-00000003/arrays.safetensors", b"")
    before = contents(place)
    printed = command("rewind", place("run"), "--epoch=1", status=2)
    assert "arrays.safetensors has 0 bytes" in printed
    assert contents(place) == before
