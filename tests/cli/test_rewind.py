from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import checkpoints
from kerasx.callbacks import ModelCheckpoint
from tests.cli.runs import fit
from tests.support import At, files_under, names_in, outcome

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def contents(folder):
    return set(files_under(folder).values())


def test_the_next_start_goes_on_from_there_as_if_nothing_had_come_after(command):
    def script(folder, *last):
        each_epoch = ModelCheckpoint(f"{folder}/{{epoch}}.keras", max_to_keep=9)
        return fit(f"{folder}/best.keras", each_epoch, *last, saving={"max_to_keep": 9}, rate=0.005)

    def refused():
        assert "is going" in command("rewind", "run", "--epoch", 1, status=2)

    whole = script("whole")
    script("run", At(refused, epoch=2))
    before, logs = contents("run"), checkpoints.history("run")
    assert "keeps: epoch 1, epoch 2, epoch 3, epoch 4" in command(
        "rewind", "run", "--epoch=7", status=2
    )
    assert "already" in command("rewind", "run", "--epoch=4")
    assert "best.keras" in command("rewind", "run/best.keras", "--epoch=2")
    assert contents("run") == before
    assert names_in("run", "*.keras") == ["1.keras", "2.keras"]
    assert checkpoints.history("run") == {name: each[:2] for name, each in logs.items()}
    assert command("show", "run", "--json")["best"]["value"] == min(logs["val_loss"][:2])
    [aside] = Path("run/best.keras.state").glob("rewound-*")
    assert checkpoints.latest(aside).epoch == 4
    command("verify", "run")

    resumed = script("run")
    assert outcome(resumed) == outcome(whole)
    assert Path("run.csv").read_text() == Path("whole.csv").read_text()
    assert names_in("run", "*.keras") == names_in("whole", "*.keras")
    assert checkpoints.latest(aside).epoch == 4


def test_back_to_the_best_before_it_diverged_keeps_the_best_file(command):
    diverged = fit(rate=0.9, epochs=5).history.history["val_loss"]
    best, saved = checkpoints.best("run"), Path("run/best.keras").read_bytes()
    assert best.epoch < 4
    command("rewind", "run", "--epoch", best.epoch)
    assert Path("run/best.keras").read_bytes() == saved
    model = fit(rate=0.01, epochs=5, saving={"force_learning_rate": True})
    losses = model.history.history["val_loss"]
    assert losses[: best.epoch] == diverged[: best.epoch] and losses != diverged
    assert model.optimizer.learning_rate.numpy() == np.float32(0.01)
    assert command("show", "run", "--json")["status"] == "finished"


def test_back_to_the_end_of_an_earlier_phase(command):
    whole = fit("whole/best.keras", epochs=2, phases=2)
    fit(epochs=2, phases=2)
    command("rewind", "run", "--epoch=2", "--phase=1")
    facts = command("show", "run", "--json")
    assert (facts["step"], facts["status"]) == (6, "paused")
    first = fit("first/best.keras", epochs=2)
    kept, expected = (keras.models.load_model(f"{n}/best.keras") for n in ("run", "first"))
    np.testing.assert_equal(kept.get_weights(), expected.get_weights())
    assert checkpoints.history("run") == first.history.history
    assert outcome(fit(epochs=2, phases=2)) == outcome(whole)
    assert Path("run.csv").read_text() == Path("whole.csv").read_text()


def test_a_notebook_cell_that_is_run_again_goes_on_from_the_rewind(command, monkeypatch):
    whole = fit(saving={"max_to_keep": 9})
    monkeypatch.setattr("tests.cli.runs.restart", lambda: None)
    command("rewind", "run", "--epoch=1")
    assert outcome(fit(saving={"max_to_keep": 9})) == outcome(whole)
    assert len(command("show", "run", "--json")["phases"]) == 1


def test_a_damaged_state_is_refused_and_nothing_moves(command):
    fit(epochs=2)
    (checkpoints.list_checkpoints("run")[0].path / "arrays.safetensors").write_text("")
    before = files_under("run")
    assert "arrays.safetensors has 0 bytes" in command("rewind", "run", "--epoch=1", status=2)
    assert files_under("run") == before
