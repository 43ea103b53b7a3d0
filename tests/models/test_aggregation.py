"""The terms' gradients: their diagnostics, PCGrad and UPGrad."""

import itertools

import keras
import numpy as np
import pytest
from keras import ops
from scipy.optimize import nnls

from kerasx import KerasxWarning
from kerasx.callbacks import TensorBoard
from kerasx.losses import Combined
from kerasx.models import StepModel, Supervised, _conflicts
from tests.events import curves
from tests.support import BACKEND, At, Crash, X, bits, only_on, outcome, train

JIT = BACKEND != "torch"
TARGETS = X[:, :1] + X[:, 1:2]


def upgrad(jacobian):
    """The projections on the dual cone, by SciPy's exact solver."""
    return sum(row + nnls(jacobian.T, -row)[0] @ jacobian for row in jacobian)


def pcgrad(jacobian, step=0):
    total = 0
    for row, order in zip(jacobian, _conflicts.orders(len(jacobian))[step], strict=True):
        for other in jacobian[order]:
            row = row - min(row @ other, 0) / max(other @ other, 1e-300) * other
        total = total + row
    return total


def aggregated(aggregation, jacobian, step=0):
    gram = ops.convert_to_tensor((jacobian @ jacobian.T).astype("float32"))
    factors = _conflicts.term_factors(aggregation, *_conflicts.norms_and_cosines(gram), step)
    return ops.convert_to_numpy(factors) @ jacobian


def jacobians(count):
    """With more terms than dimensions, sizes far apart, and zero, equal and opposite rows."""
    rng = np.random.default_rng(count)
    for width in (2, count, 30):
        yield rng.normal(size=(count, width))
        yield rng.normal(size=(count, width)) * 10.0 ** rng.integers(-4, 4, (count, 1))
        for factor in (0, 1, -2):
            rows = rng.normal(size=(count, width))
            yield np.vstack([rows[:-1], factor * rows[0]])


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.exhaustive
def test_the_arithmetic_is_that_of_the_definitions(count):
    for step, jacobian in enumerate(jacobians(count)):
        size = np.linalg.norm(jacobian)
        for name, expected in (("upgrad", upgrad(jacobian)), ("pcgrad", pcgrad(jacobian, step))):
            np.testing.assert_allclose(aggregated(name, jacobian, step), expected, atol=2e-3 * size)
            agreeing = np.abs(jacobian)
            assert (aggregated(name, agreeing) == np.ones(count) @ agreeing).all()
    assert len({str(order) for order in _conflicts.orders(count)}) > (count > 2)


@only_on("torch")
@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_arithmetic_is_torchjds(count, monkeypatch):
    import torch

    peer = pytest.importorskip("torchjd.aggregation")
    jacobian = np.random.default_rng(count).normal(size=(count, 12))
    jacobian[1] -= jacobian[0]
    orders = (torch.tensor([*order, n]) for n, order in enumerate(_conflicts.orders(count)[0]))
    monkeypatch.setattr(torch, "randperm", lambda _: next(orders))
    for name, method in (("pcgrad", peer.PCGrad()), ("upgrad", peer.UPGrad(torch.ones(count)))):
        expected = method(torch.tensor(jacobian, dtype=torch.float32)).numpy()
        np.testing.assert_allclose(aggregated(name, jacobian), expected, atol=2e-2)


JACOBIAN = np.array([[1, 2, 0, 1], [-2, -1, 1, 0], [0.5, -3, 0, 0], [0, 0, 0, 0]])


class Planes(StepModel):
    """Each term is linear, with a row of `JACOBIAN` as its gradient. Some lack some variables."""

    def __init__(self):
        super().__init__()
        self.shared = self.add_weight((2,), "ones", regularizer=keras.regularizers.L2(0.25))
        self.own, self.other, self.unused = (self.add_weight((), "ones") for _ in range(3))

    def train_step(self, data):
        def terms():
            first, second = ops.mean(data) * self.shared[0], self.shared[1]
            return {
                "z": first + 2 * second + self.other,
                "a": -2 * first - second + self.own,
                "m": 0.5 * first - 3 * second,
                "still": ops.mean(data),
            }

        return self.minimize(terms)


@pytest.mark.later_cases("slow")
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("aggregation", _conflicts.AGGREGATIONS)
def test_a_step_logs_the_true_gradients_aggregates_them_and_skips_an_overflow(aggregation):
    model = Planes()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 2.0**80)
    model.compile(optimizer, aggregation=aggregation, diagnostics="terms", jit_compile=JIT)
    logs = model.train_on_batch(np.full((2, 1), 1e20, "float32"), return_dict=True)
    assert (logs["skipped_steps"], logs["z_gradient_norm"], logs["z_a_cosine"]) == (1, 0, 0)
    assert (np.hstack(model.get_weights()) == 1).all()
    logs = model.train_on_batch(np.ones((2, 1), "float32"), return_dict=True)
    update = {"sum": JACOBIAN.sum(0), "pcgrad": pcgrad(JACOBIAN), "upgrad": upgrad(JACOBIAN)}
    expected = 1 - np.append(update[aggregation] + [0.5, 0.5, 0, 0], 0)
    np.testing.assert_allclose(np.hstack(model.get_weights()), expected, atol=1e-3)
    rows = dict(zip(["z", "a", "m", "still"], JACOBIAN, strict=True))
    for name, row in rows.items():
        assert logs[f"{name}_gradient_norm"] == pytest.approx(np.linalg.norm(row))
    for (first, a), (second, b) in itertools.combinations(rows.items(), 2):
        cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)
        assert logs[f"{first}_{second}_cosine"] == pytest.approx(cosine)


@keras.saving.register_keras_serializable("tests")
def against(labels, predictions):
    return ops.square(predictions + 0.5 * labels)[:, 0]


def recurrent(**options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Reshape((2, 2)), keras.layers.SimpleRNN(3), keras.layers.Dropout(0.2)]
    model = Supervised(keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)]))
    model.compile(keras.optimizers.SGD(0.1), ["mse", against], [1.0, 2.0], **options)
    return model


def test_diagnostics_leave_the_update_alone_and_can_be_taken_every_few_steps():
    norms = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: norms.append(logs["mse_gradient_norm"])
    )
    arguments = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    (plain := recurrent()).fit(X[:24], TARGETS[:24], **arguments)
    watched = recurrent(diagnostics="terms", diagnostics_every=2)
    board = TensorBoard("logs", write_graph=False)
    history = watched.fit(X[:24], TARGETS[:24], callbacks=[watch, board], **arguments).history
    assert bits(watched) == bits(plain)
    assert norms[0] == norms[1] != norms[2] != norms[3] == norms[4] != norms[5]
    assert -1 < history["mse_against_cosine"][0] < 1
    assert "epoch_mse_against_cosine" in curves("logs/train")


def test_the_terms_of_supervised_are_those_of_each_output_after_their_weights():
    inputs = keras.Input((4,))
    shared = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(inputs)
    outputs = [keras.layers.Identity(name=name)(shared) for name in ("up", "down")]
    model = Supervised(keras.Model(inputs, outputs))
    losses = {"up": "mse", "down": Combined({"square": "mse", "size": "mae"}, [3.0, 0.25])}
    options = {"aggregation": "upgrad", "diagnostics": "terms"}
    model.compile(keras.optimizers.SGD(1.0), losses, {"up": 0.5, "down": 2.0}, **options)
    up, down = TARGETS, -X[:, :1]
    logs = model.train_on_batch(X, [up, down], return_dict=True)
    jacobian = -np.hstack([0.5 * 2 * up, 6 * 2 * down, 0.5 * np.sign(down)]).T @ X / len(X)
    np.testing.assert_allclose(model.get_weights()[0][:, 0], -upgrad(jacobian), atol=2e-3)
    norms = [logs[f"{name}_gradient_norm"] for name in ("up", "down_square", "down_size")]
    assert norms == pytest.approx(np.linalg.norm(jacobian, axis=1), rel=1e-5)
    sizes = np.mean([0.5 * up**2, 6 * down**2, 0.5 * np.abs(down)], axis=(1, 2))
    assert logs["loss"] == pytest.approx(sizes.sum(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weighting", "aggregation"), [("dwa", "pcgrad"), ("normalized", "upgrad")]
)
@pytest.mark.exhaustive
def test_all_survives_a_kill_and_a_file(weighting, aggregation, mixed_float16):
    def fit(folder, *last):
        keras.utils.set_random_seed(0)
        model = Supervised(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
        loss = Combined(["mse", "mae", against], weighting=weighting)
        options = {"aggregation": aggregation, "diagnostics": "terms", "diagnostics_every": 3}
        model.compile("adam", loss, jit_compile=JIT, **options)
        train(model, folder, after=last, saving={"save_freq": 1}, epochs=4)
        return model

    with pytest.raises(Crash):
        fit("run", At(batch=12))
    model = fit("run")
    assert outcome(model) == outcome(fit("whole"))
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    assert loaded.term_weights() == model.term_weights() != dict.fromkeys(model.loss.names, 1)
    assert loaded.get_compile_config()["aggregation"] == aggregation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregation": "mean"}, "aggregation='mean'"),
        ({"diagnostics": "all"}, "diagnostics='all'"),
        ({"diagnostics": "terms", "diagnostics_every": 0}, "diagnostics_every=0"),
        ({"diagnostics_every": 5}, 'needs `diagnostics="terms"`'),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        Planes().compile("sgd", **options)


@pytest.mark.exhaustive
def test_a_loss_without_terms_gets_a_warning():
    model = Supervised(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
    model.compile("sgd", "mse", aggregation="pcgrad")
    with pytest.warns(KerasxWarning, match="no loss has several terms"):
        model.train_on_batch(X, TARGETS)


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    "arguments",
    [{"aggregation": "pcgrad"}, {"diagnostics": True}, {"transform_gradients": True}],
    ids=lambda each: next(iter(each)),
)
def test_the_scales_of_float8_are_no_gradients(arguments):
    def network():
        keras.utils.set_random_seed(0)
        made = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        made.quantize("float8")
        return made

    seen = []

    class Watched(Supervised):
        def transform_gradients(self, gradients, variables, *others):
            seen.extend(n for each, n in zip(gradients, variables, strict=True) if each is not None)
            return gradients

    stock, is_watched = network(), arguments.get("transform_gradients")
    model = Watched(network()) if is_watched else Supervised(network())
    halves = Combined({"a": "mse", "b": "mse"}, {"a": 0.5, "b": 0.5})
    stock.compile("sgd", "mse")
    model.compile("sgd", halves, **({} if is_watched else arguments))
    for each in (stock, model):
        each.fit(X, TARGETS, len(X), epochs=3, shuffle=False, verbose=0)
    for found, expected in zip(model.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.02, atol=1e-3)
    assert not any(each.overwrite_with_gradient for each in seen)
    assert model.history.history.get("gradient_norm", [0])[0] < 10
