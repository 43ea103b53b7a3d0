import json

import keras
import numpy as np
import pytest
from keras import ops
from sklearn import metrics as sk

import kerasx
from kerasx import _keras
from kerasx.addons import metrics
from tests.addons.cases import Data
from tests.addons.contract import assert_resumes, reloaded

DATA = Data(3)
SKLEARN = [
    (
        lambda: metrics.CohenKappa(4, weightage="quadratic"),
        lambda y, p, w: sk.cohen_kappa_score(
            y.argmax(1), p.argmax(1), weights="quadratic", sample_weight=w
        ),
    ),
    (
        lambda: metrics.MatthewsCorrelationCoefficient(4),
        lambda y, p, w: sk.matthews_corrcoef(y.argmax(1), p.argmax(1), sample_weight=w),
    ),
    (
        lambda: metrics.F1Score(4, "weighted"),
        lambda y, p, w: sk.f1_score(y.argmax(1), p.argmax(1), average="weighted", sample_weight=w),
    ),
    (
        lambda: metrics.FBetaScore(4, beta=0.5, threshold=0.3),
        lambda y, p, w: sk.fbeta_score(
            y, p > 0.3, beta=0.5, average=None, sample_weight=w, zero_division=0
        ),
    ),
    (
        lambda: metrics.HammingLoss("multilabel", threshold=0.3),
        lambda y, p, w: sk.hamming_loss(y, p > 0.3, sample_weight=w),
    ),
    (
        lambda: metrics.MultiLabelConfusionMatrix(4),
        lambda y, p, w: sk.multilabel_confusion_matrix(y, p > 0.5, sample_weight=w),
    ),
    (
        lambda: metrics.RSquare(multioutput="variance_weighted"),
        lambda y, p, w: sk.r2_score(y, p, sample_weight=w, multioutput="variance_weighted"),
    ),
    (
        lambda: metrics.PearsonsCorrelation(actual_cutpoints=9, preds_cutpoints=20001),
        lambda y, p, w: correlation(np.cov(y.ravel(), p.ravel(), aweights=np.repeat(w, 4))),
    ),
]


def correlation(covariances):
    return covariances[0, 1] / np.sqrt(covariances[0, 0] * covariances[1, 1])


@pytest.mark.slow
def test_in_a_compiled_model_they_are_scikit_learns_and_survive_a_kill_and_a_file(mixed_float16):
    def build():
        keras.utils.set_random_seed(0)
        head = keras.layers.Softmax(dtype="float32")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), head])
        listed = [make() for make, _ in SKLEARN]
        jit = keras.backend.backend() != "torch"
        model.compile(keras.optimizers.SGD(0.5), "mse", weighted_metrics=listed, jit_compile=jit)
        return model

    x, y, weights = DATA.logits, DATA.one_hot, DATA.weights
    model = reloaded(assert_resumes(build, x, y, sample_weight=weights))
    logs = model.evaluate(x, y, 4, sample_weight=weights, return_dict=True, verbose=0)
    for make, score in SKLEARN:
        expected = score(y, model.predict_on_batch(x), weights)
        np.testing.assert_allclose(ops.convert_to_numpy(logs[make().name]), expected, atol=1e-3)
    assert _keras.infer_mode(model, "f1_score") == "max"
    assert _keras.infer_mode(model, "hamming_loss") == "min"


@pytest.mark.parametrize(("make", "score"), SKLEARN, ids=[make().name for make, _ in SKLEARN])
def test_masked_steps_of_sequences_do_not_count(make, score):
    metric = keras.metrics.deserialize(json.loads(json.dumps(keras.metrics.serialize(make()))))
    assert metric.get_config() == make().get_config()
    assert np.isfinite(ops.convert_to_numpy(metric.result())).all()
    is_real = np.arange(12) % 5 > 0
    predictions = ops.convert_to_tensor(DATA.softmax[:, None])
    _keras.set_mask(predictions, ops.convert_to_tensor(is_real[:, None]))
    metric.update_state(DATA.one_hot[::-1, None].copy(), predictions)
    metric.reset_states()
    metric.update_state(DATA.one_hot[:, None], predictions, DATA.weights)
    expected = score(DATA.one_hot[is_real], DATA.softmax[is_real], DATA.weights[is_real])
    np.testing.assert_allclose(ops.convert_to_numpy(metric.result()), expected, atol=1e-4)


def test_flat_labels_go_with_one_column_of_predictions():
    y, p = DATA.binary[:, 0], DATA.chance
    for metric, expected in [
        (metrics.RSquare(), sk.r2_score(y, p)),
        (metrics.F1Score(1, "macro", 0.5), sk.f1_score(y, p > 0.5)),
        (metrics.HammingLoss("multilabel", threshold=0.5), sk.hamming_loss(y, p > 0.5)),
        (metrics.MatthewsCorrelationCoefficient(2), sk.matthews_corrcoef(y, p > 0.5)),
        (metrics.CohenKappa(2), sk.cohen_kappa_score(y, p > 0.5)),
    ]:
        assert float(metric(y, p)) == pytest.approx(expected, abs=1e-5), metric.name


def test_one_class_scores_zero_and_an_unknown_one_nan():
    assert float(metrics.CohenKappa(3)([1, 1], [1, 1])) == 0
    assert float(metrics.MatthewsCorrelationCoefficient(3)([1, 1], [1, 1])) == 0
    assert np.isnan(float(metrics.CohenKappa(3)([1, 3], [1, 1])))
    assert float(metrics.CohenKappa(3)([0, 1, -1], [0, 1, 1], [1, 1, 0])) == 1
    assert [float(metrics.RSquare()([2.0, 2.0], [2.0, last])) for last in (2.0, 3.0)] == [1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.CohenKappa(1), "num_classes=1"),
        (lambda: metrics.CohenKappa(4)(DATA.classes, DATA.ratings), "regression=True"),
        (lambda: metrics.CohenKappa(3)(DATA.classes, DATA.softmax), "`num_classes=3` columns"),
        (lambda: metrics.F1Score(4)(DATA.classes, DATA.softmax), "one-hot"),
        (lambda: metrics.F1Score(3)(DATA.one_hot, DATA.softmax), "`num_classes=3` columns"),
        (lambda: metrics.F1Score(1)(DATA.binary, DATA.chance), "threshold=0.5"),
        (lambda: metrics.FBetaScore(4, "mean"), "average='mean'"),
        (lambda: metrics.HammingLoss("binary"), "mode='binary'"),
        (lambda: metrics.PearsonsCorrelation(preds_min=2), "`preds_min` must be below"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, kerasx.KerasxWarning), match=message):
        make()
