import tracemalloc

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints
from kerasx.callbacks import ModelCheckpoint, RetrievalScores
from kerasx.metrics import retrieval, retrieval_scores
from tests.support import X, Y, bits, classifier


def clusters(rng, rows=60):
    labels = rng.integers(0, rng.integers(2, 30), rows)
    return rng.normal(size=(30, 3))[labels] + rng.normal(size=(rows, 3)), labels


def by_definition(embeddings, labels):
    scores = []
    for query, label in enumerate(labels):
        order = np.argsort(np.linalg.norm(embeddings - embeddings[query], axis=1))[1:]
        hits = labels[order] == label
        if relevant := hits.sum():
            precisions = [hits[: rank + 1].mean() * hits[rank] for rank in range(relevant)]
            scores.append([hits[0], hits[:5].any(), 1, np.mean(precisions), hits[:relevant].mean()])
    names = ["recall_at_1", "recall_at_5", "recall_at_999", "map_at_r", "r_precision"]
    return dict(zip(names, np.mean(scores, axis=0), strict=True))


@pytest.mark.parametrize("cells", [1, 500, 1 << 22])
def test_scores_match_the_definition_in_any_chunks(cells, monkeypatch):
    monkeypatch.setattr(retrieval, "_CELLS", cells)
    rng = np.random.default_rng(cells)
    for _ in range(5):
        embeddings, labels = clusters(rng)
        far = (embeddings + 5000).astype("float32")
        scores = retrieval_scores(far, labels.astype(str)[:, None], k=(1, 5, 999))
        assert scores == pytest.approx(by_definition(far.astype("float64"), labels))


@pytest.mark.slow
def test_scores_match_pytorch_metric_learning():
    pytest.importorskip("pytorch_metric_learning")
    from pytorch_metric_learning.distances import LpDistance
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    names = {"precision_at_1": "recall_at_1", "mean_average_precision_at_r": "map_at_r"}
    names["r_precision"] = "r_precision"
    neighbours = CustomKNN(LpDistance(normalize_embeddings=False))
    calculator = AccuracyCalculator(tuple(names), knn_func=neighbours, k="max_bin_count")
    rng = np.random.default_rng(0)
    for _ in range(5):
        embeddings, labels = clusters(rng)
        theirs = calculator.get_accuracy(embeddings, labels)
        expected = {names[name]: value for name, value in theirs.items()}
        assert retrieval_scores(embeddings, labels) == pytest.approx(expected)


def test_the_whole_matrix_is_never_held(monkeypatch):
    monkeypatch.setattr(retrieval, "_CELLS", 1 << 14)
    embeddings, labels = clusters(np.random.default_rng(0), 3000)
    tracemalloc.start()
    retrieval_scores(embeddings, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": np.eye(3)[Y]}, "one-hot"),
        ({"labels": np.arange(len(X))}, "a class with two rows"),
        ({"embeddings": X[:5]}, r"shape \(37, width\)"),
        ({"embeddings": np.where(X[3, 1] == X, np.nan, X)}, "row 3 is not"),
        ({"k": (1, 0)}, "k=0"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        retrieval_scores(**{"embeddings": X, "labels": Y, **arguments})


@pytest.mark.slow
def test_the_callback_drives_others_and_leaves_training_as_it_is():
    plain = classifier()
    plain.fit(X, Y, epochs=3, verbose=0)
    model, scores = classifier(), RetrievalScores(X, Y, k=(1, 2))
    stop = keras.callbacks.EarlyStopping("val_map_at_r", min_delta=9, patience=2, mode="max")
    save = ModelCheckpoint("run", "val_map_at_r", track=[stop])
    history = model.fit(X, Y, epochs=9, callbacks=[scores, stop, save], verbose=0).history
    assert bits(model) == bits(plain)
    assert checkpoints.best("run").logs["val_map_at_r"] == max(history["val_map_at_r"])
    for name, value in retrieval_scores(model.predict(X, 256, verbose=0), Y, k=(1, 2)).items():
        assert history[f"val_{name}"][-1] == value

    with pytest.raises(ValueError, match="must be listed before"):
        model.fit(X, Y, callbacks=[ModelCheckpoint("other", "val_map_at_r"), scores], verbose=0)
    with pytest.raises(ValueError, match="a `prefix` of its own"):
        model.fit(X, Y, callbacks=[scores, RetrievalScores(X, Y)], verbose=0)
    with pytest.warns(KerasxWarning, match="aren't finite"):
        history = model.fit(X * np.nan, Y, callbacks=[scores], verbose=0).history
    assert np.isnan(history["val_recall_at_1"]).all()
    with pytest.raises(ValueError, match="a row for each of the 5 labels"):
        RetrievalScores(X, [0, 0, 1, 1, 2])


def test_an_outlier_does_not_blur_the_rest():
    embeddings, labels = clusters(np.random.default_rng(0))
    embeddings = embeddings.astype("float32")
    embeddings[0] = 1e6
    expected = by_definition(embeddings.astype("float64"), labels)
    assert retrieval_scores(embeddings, labels, k=(1, 5, 999)) == pytest.approx(expected)
