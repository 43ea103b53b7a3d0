"""Values, gradients, trajectories and files, beside those of the real tensorflow-addons."""

import functools
import json
import math
import os
import subprocess

import keras
import numpy as np
import pytest
from keras import ops

import kerasx.addons as tfa
from tests.addons import cases
from tests.losses.test_triplet import FIXTURE, assert_agrees_with_addons
from tests.support import ROOT, with_gradients

KIT = cases.Kit(
    tfa,
    keras,
    keras.optimizers,
    ops.convert_to_tensor,
    lambda values, name: keras.Variable(values, name=name),
    with_gradients,
)


@functools.cache
def reference(folder):
    stored = np.load(folder / "pieces.npz")
    shapes = json.loads(str(stored["shapes"]))
    parts = np.split(stored["values"], np.cumsum(list(map(math.prod, shapes.values())))[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def assert_same(name, folder, seed):
    expected = [each for key, each in reference(folder).items() if key.startswith(f"{name}|")]
    for found, wanted in zip(cases.run(name, KIT, seed), expected, strict=True):
        found = ops.convert_to_numpy(found)
        assert found.shape == wanted.shape, name
        np.testing.assert_allclose(found, wanted, 2e-5, 2e-5, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("name", cases.CASES)
def test_case(name):
    assert_same(name, FIXTURE, 0)


@pytest.mark.slow
@pytest.mark.skipif("ADDONS_PYTHON" not in os.environ, reason="`make test-all` sets addons up")
@pytest.mark.exhaustive
def test_live_on_other_data(tmp_path):
    script = ROOT / "tests/addons/reference.py"
    subprocess.run([os.environ["ADDONS_PYTHON"], script, tmp_path, "1"], check=True)
    assert_agrees_with_addons(tmp_path)
    for name in cases.CASES:
        assert_same(name, tmp_path, 1)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("name", ["layers", "field"])
def test_a_saved_model_predicts_and_trains_on_as_it_did(name):
    """The next step needs the optimizer's state, and the gradient of an unreduced loss's sum."""
    model, (x, y) = keras.models.load_model(FIXTURE / f"{name}.h5"), cases.saved_data()
    expected = reference(FIXTURE)
    np.testing.assert_allclose(model.predict_on_batch(x), expected[f"{name} before"], atol=1e-5)
    logs = model.train_on_batch(x, y)
    np.testing.assert_allclose(logs, expected[f"{name} loss"], atol=1e-5)
    np.testing.assert_allclose(model.predict_on_batch(x), expected[f"{name} after"], atol=2e-5)


def test_each_name_of_addons_is_here_or_says_what_became_of_it():
    names = json.loads(str(np.load(FIXTURE / "pieces.npz")["names"]))
    modules = {getattr(tfa, part): listed for part, listed in names.items()}
    modules[tfa] = ["options", "register_all", "rnn", "seq2seq", "types"]
    for module, listed in modules.items():
        for name in set(listed) - set(module.__all__):
            with pytest.raises(AttributeError, match=f"'{name}'.*successor"):
                getattr(module, name)
    with pytest.raises(AttributeError, match=r"no attribute 'Adamw'$"):
        _ = tfa.optimizers.Adamw
