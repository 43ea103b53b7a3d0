import itertools
import json

import keras
import numpy as np
import pytest
from keras import ops

from kerasx import losses
from kerasx.losses import TripletHardLoss, TripletSemiHardLoss, _mining
from kerasx.models import Supervised
from tests.support import BACKEND, ROOT, X, Y, with_gradients

FIXTURE = ROOT / "tests/fixtures/addons"
LOSSES = [TripletSemiHardLoss(), TripletHardLoss(), TripletHardLoss(soft=True, name="soft")]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)


def manhattan(rows):
    return ops.sum(ops.abs(rows[:, None] - rows[None]), axis=2)


def value_and_gradient(loss, labels, embeddings):
    labels = ops.convert_to_tensor(labels)
    value, gradient = with_gradients(lambda rows: loss(labels, rows), embeddings)
    return float(value), gradient


def assert_agrees_with_addons(folder):
    arrays = np.load(folder / "arrays.npz")
    cases = list(enumerate(json.loads((folder / "cases.json").read_text())))
    assert len(cases) == 48
    for number, case in cases:
        loss = keras.losses.deserialize(case["loss"], {"manhattan": manhattan})
        batch = arrays[f"{case['batch']} labels"], arrays[f"{case['batch']} embeddings"]
        value, gradient = value_and_gradient(loss, *batch)
        assert value == pytest.approx(case["value"], rel=1e-5, abs=1e-5), case
        np.testing.assert_allclose(gradient, arrays[f"gradient {number}"], atol=1e-5, err_msg=case)


def test_configs_values_and_gradients_are_those_of_addons():
    assert_agrees_with_addons(FIXTURE)


def test_a_model_that_was_saved_with_addons_loads():
    loss = keras.models.load_model(FIXTURE / "model.h5").loss
    assert (type(loss), loss.margin, loss.soft) == (TripletHardLoss, 0.25, True)


def by_definition(labels, embeddings, weights, hard):
    distances = np.linalg.norm(embeddings[:, None] - embeddings[None], axis=2)
    hinges = []
    for anchor, row in enumerate(distances):
        positives = row[(labels == labels[anchor]) & (np.arange(len(row)) != anchor)]
        negatives = row[labels != labels[anchor]]
        if not (len(positives) and len(negatives)):
            continue
        for positive in [positives.max()] if hard else positives:
            semihard = min(negatives[negatives > positive], default=negatives.max())
            negative = negatives.min() if hard else semihard
            hinges.append(weights[anchor] * max(positive - negative + 1, 0))
    return np.mean(hinges) if hinges else 0.0


@pytest.mark.parametrize("way", ["passes", "sorting", "hard"])
def test_any_labels_match_the_definition(way, monkeypatch):
    """Lone anchors, one class, ties, duplicates and sample weights too."""
    monkeypatch.setattr(_mining, "_MOST_PASSES", 99 if way == "passes" else -1)
    monkeypatch.setattr(_mining, "_BLOCK", 7)
    loss = TripletHardLoss() if way == "hard" else TripletSemiHardLoss()
    function = pytest.importorskip("jax").jit(loss) if BACKEND == "jax" else loss
    rng = np.random.default_rng(0)
    for classes, is_lattice in itertools.product([1, 2, 3, 5, 9, 40], [False, True] * 2):
        labels, weights = rng.integers(0, classes, 12), rng.random(12)
        embeddings = rng.integers(0, 3, (12, 2)) if is_lattice else rng.normal(size=(12, 2))
        value = function(labels[:, None], embeddings.astype("float32"), weights)
        expected = by_definition(labels, embeddings, weights, way == "hard")
        assert float(value) == pytest.approx(expected, abs=1e-5)


@each_loss
def test_without_a_triplet_the_loss_and_its_gradient_are_zero(loss):
    for labels in ([0, 1, 2], [4, 4, 4], [0]):
        value, gradient = value_and_gradient(loss, np.array(labels), X[: len(labels)])
        assert (value, np.abs(gradient).max()) == (0, 0)


@each_loss
def test_extreme_embeddings(loss):
    expected, _ = value_and_gradient(loss, Y, X + 1000 - 1000)
    assert value_and_gradient(loss, Y, X + 1000)[0] == pytest.approx(expected, abs=1e-5)
    large = (X * 10000).astype("float16")
    value, gradient = value_and_gradient(loss, Y, large)
    assert value == pytest.approx(value_and_gradient(loss, Y, large.astype("float32"))[0])
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    collapsed, gradient = value_and_gradient(loss, Y, np.full_like(X, 0.3))
    assert (collapsed, np.abs(gradient).max()) == (
        pytest.approx(np.log(2) if loss.name == "soft" else 1),
        0,
    )
    for bad in (np.nan, np.inf):
        assert np.isnan(value_and_gradient(loss, Y, np.where(X[3, 0] == X, bad, X))[0])


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", {"tensorflow": [False, True]}.get(BACKEND, ["auto"]))
def test_inside_fit(jit_compile, mixed_float16):
    """With a short last batch, and labels that float32 would merge."""
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.layers.Dense(4)])
    model = Supervised(network)
    model.compile(keras.optimizers.Adam(0.05), LOSSES[:2], jit_compile=jit_compile)
    labels = (X[:, 0] > 0) + 2**24
    history = model.fit(X, labels, batch_size=32, epochs=8, verbose=0).history
    for name in ("triplet_semihard_loss", "triplet_hard_loss"):
        assert history[name][-1] < 0.97 * history[name][0]
    network.compile("sgd", LOSSES[0], jit_compile=jit_compile)
    embeddings = network.predict(X, batch_size=64, verbose=0).astype("float64")
    expected = by_definition(labels, embeddings, np.ones(len(X)), hard=False)
    assert network.evaluate(X, labels[:, None], 64, verbose=0) == pytest.approx(expected, abs=5e-3)


def test_function_forms_and_serialization():
    for function, loss in [
        (losses.triplet_semihard_loss, TripletSemiHardLoss(0.5, manhattan)),
        (losses.triplet_hard_loss, TripletHardLoss(0.5, distance_metric=manhattan)),
    ]:
        config = json.loads(json.dumps(keras.losses.serialize(loss)))
        loaded = keras.losses.deserialize(config, {"manhattan": manhattan})
        assert float(loaded(Y, X)) == float(function(Y, X, 0.5, distance_metric=manhattan)) > 0
        assert keras.losses.deserialize(keras.losses.serialize(function)) is function


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LOSSES[0](np.eye(3)[Y], X), "not one-hot labels"),
        (lambda: LOSSES[1](Y, X[..., None]), r"shape \(batch, width\)"),
        (lambda: LOSSES[1](Y[:5], X), "5 labels"),
        (lambda: TripletSemiHardLoss(distance_metric="l2"), "distance_metric='l2'"),
        (lambda: TripletHardLoss(distance_metric=lambda e: e)(Y, X), r"\(batch, batch\)"),
        (lambda: TripletSemiHardLoss("1"), "margin='1'"),
        (lambda: TripletHardLoss(1.0, "L2"), "soft='L2'"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
