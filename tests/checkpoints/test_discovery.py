import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import checkpoints
from tests import children
from tests.support import (
    ROOT,
    VALIDATION,
    X,
    bits,
    classifier,
    linear,
    same_on_every_backend,
    train,
)


def test_nothing_there():
    for path in ("nowhere", "no/cp-{epoch}.keras", Path()):
        assert checkpoints.current_epoch(path) == 0
        assert checkpoints.latest(path) is checkpoints.best(path) is None
        assert checkpoints.list_checkpoints(path) == []
    with pytest.raises(checkpoints.CheckpointError, match="no checkpoint at 'nowhere'"):
        checkpoints.restore(linear(), "nowhere")


@same_on_every_backend
def test_a_run_is_found_by_its_filepath_or_its_folder():
    history = train(linear(), "run/cp-{epoch}.keras", validation_data=VALIDATION).history
    latest = checkpoints.latest("run")
    assert latest == checkpoints.latest("run/cp-{epoch}.keras") == checkpoints.latest(latest.path)
    assert (latest.epoch, latest.step) == (3, 15)
    assert latest.logs == {name: values[-1] for name, values in history.items()}
    assert checkpoints.best("run").epoch == 1 + np.argmin(history["val_loss"])
    header, *_, last = str(checkpoints.list_checkpoints("run")).splitlines()
    assert header.split() == ["epoch", "step", "loss", "val_loss", "path"]
    assert last.split()[:3] == ["3", "15", f"{history['loss'][-1]:.4g}"]


@same_on_every_backend
def test_a_folder_of_different_runs_is_ambiguous():
    for name in ("runs/a", "runs/b"):
        train(linear(), name, epochs=1)
    with pytest.raises(checkpoints.CheckpointError, match="different runs"):
        checkpoints.latest("runs")


def test_restore():
    trained = classifier()
    train(trained, epochs=2)
    first, last = checkpoints.list_checkpoints("run")
    model = classifier(1)
    assert checkpoints.restore(model, first) == first
    assert bits(model) != bits(trained)
    assert checkpoints.restore(model, "run") == last
    assert bits(model) == bits(trained)

    fresh = classifier(1, keras.optimizers.SGD())
    checkpoints.restore(fresh, "run", weights_only=True)
    np.testing.assert_equal(fresh.get_weights(), trained.get_weights())
    assert fresh.optimizer.iterations.numpy() == 0


def test_restore_reaches_what_normalization_has_learned():
    def make_model(data):
        normalize = keras.layers.Normalization()
        normalize.adapt(data)
        model = keras.Sequential([keras.Input((4,)), normalize, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    train(trained := make_model(X), epochs=1)
    checkpoints.restore(model := make_model(X * 5), "run")
    np.testing.assert_array_equal(model.predict(X, verbose=0), trained.predict(X, verbose=0))


@pytest.mark.parametrize("document", ["kerasx.json", "epoch-0001-step-00000005/state.json"])
@same_on_every_backend
def test_a_newer_format_is_refused(document):
    train(linear(), epochs=1)
    path = Path("run", document)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    for action in (lambda: checkpoints.latest("run"), lambda: train(linear())):
        with pytest.raises(checkpoints.CheckpointError, match=r"version 99.*Upgrade kerasx"):
            action()


def test_a_run_in_format_1_goes_on():
    """TensorFlow wrote the fixture, from `children.full_run` killed after its third epoch."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    rows = Path("run/log.csv").read_text()
    saved = checkpoints.latest("run")
    assert (saved.epoch, saved.step, saved.metadata) == (3, 15, {"note": "é"})
    model = classifier(1)
    checkpoints.restore(model, saved)
    assert model.optimizer.iterations.numpy() == 15
    loss, _ = model.evaluate(*VALIDATION, verbose=0)
    assert loss == pytest.approx(saved.logs["val_loss"], rel=1e-5)

    children.full_run("run", seed=1)
    (_, epochs, history), log = children.outcome_in("run")
    assert epochs == list(range(8)), "patience went on"
    assert history["val_loss"][2] == saved.logs["val_loss"]
    assert log.startswith(rows)
