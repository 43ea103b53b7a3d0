"""Runs that earlier versions of kerasx saved."""

import shutil

import pytest

from kerasx import checkpoints
from tests.fixtures import frozen
from tests.fixtures.within_epoch import train
from tests.support import BACKEND, ROOT

# These are the losses that kerasx 0.1.0 had when it was never stopped.
LOSSES = {
    "tracked": [-0.013671875, -15.486328125, -31.900390625, -44.5810546875],
    "arrays": [-0.181640625, -16.001953125, -31.822265625, -44.7392578125],
}


@pytest.mark.parametrize("data", LOSSES)
@pytest.mark.parametrize("version", [1, 3])
def test_a_run_goes_on_within_its_epoch(version, data, capsys):
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}-within-epoch/{data}", "run")
    assert (checkpoints.latest("run").epoch, checkpoints.latest("run").batch) == (2, 2)
    weights, history = train("run", data == "tracked")
    if (version, data) == (3, "arrays") and BACKEND != "torch":
        assert "the backend was torch and is now" in capsys.readouterr().out
        assert checkpoints.latest("run").step == 18, "the epoch has started again"
    else:
        assert (weights, history["loss"]) == ([[-8.84375]], LOSSES[data])
        assert history["learning_rate"] == [0.125, 0.125, 0.125, 0.0625]


def test_a_copy_of_a_bucket_with_frozen_weights_goes_on():
    shutil.copytree(ROOT / "tests/fixtures/format-3-frozen", "run")
    model = frozen.train("run", epochs=3)
    assert model.history.history["loss"] == [1, 0.25, 0.0625]
    assert [each.sum() for each in model.get_weights()] == [16_384, 1024, 0.875]
