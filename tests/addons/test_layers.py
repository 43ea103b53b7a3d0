import itertools

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import logsumexp

import kerasx
from kerasx.addons import activations, layers, text
from tests.addons.cases import Data
from tests.addons.contract import JIT, assert_resumes, reloaded

DATA = Data(3)
WORDS = DATA.rng.integers(1, 9, (12, 5)) * (np.arange(5) >= np.arange(12)[:, None] % 3)


@pytest.mark.slow
def test_in_a_compiled_tagger_they_train_and_survive_a_kill_and_a_file(mixed_float16):
    def build():
        keras.utils.set_random_seed(0)
        words = keras.Input((None,), dtype="int32")
        start = keras.layers.Embedding(9, 4, mask_zero=True)(words)
        hidden = layers.WeightNormalization(keras.layers.Dense(4, activations.mish))(start)
        hidden = layers.GELU()(layers.GroupNormalization(2, name="fixed")(hidden))
        hidden = layers.StochasticDepth(0.8)([layers.InstanceNormalization()(start), hidden])
        model = text.CRFModelWrapper(keras.Model(words, hidden), 3)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.3), 8.0)
        model.compile(optimizer, metrics=[keras.metrics.Accuracy()], jit_compile=JIT)
        kerasx.freeze(model, "fixed")
        return model

    tags = np.where(WORDS > 0, WORDS % 3, -100)
    model = assert_resumes(build, WORDS, tags, sample_weight=DATA.weights)
    first, last = model.history.history["crf_loss"]
    assert last < 0.8 * first
    assert (model.base_model.get_layer("fixed").gamma.numpy() == 1).all()
    predicted = model.predict_on_batch(WORDS)
    np.testing.assert_array_equal(reloaded(model).predict_on_batch(WORDS), predicted)
    assert (predicted == tags)[WORDS > 0].mean() > 0.5


@pytest.mark.slow
def test_a_tagger_knows_the_padding_behind_an_rnn_and_counts_right_tags():
    rnn = keras.layers.Bidirectional(keras.layers.SimpleRNN(2, return_sequences=True))
    base = keras.Sequential([keras.layers.Embedding(9, 4, mask_zero=True), rnn])
    model, words = text.CRFModelWrapper(base, 3), np.array([[1, 2, 0, 0], [3, 4, 5, 6]])
    (_, lengths, _), tags = model(words, return_crf_internal=True)
    assert keras.ops.convert_to_numpy(lengths).tolist() == [2, 4]
    model.compile(metrics=["accuracy"])
    labels = keras.ops.convert_to_numpy(tags).copy()
    labels[1, :3] = (labels[1, :3] + 1) % 3
    assert model.test_on_batch(words, labels, return_dict=True)["accuracy"] == pytest.approx(0.5)
    with pytest.raises(TypeError, match="symbolic tensors"):
        text.crf_decode(keras.Input((4, 3)), np.eye(3), [4])


def enumerated(potentials, transitions):
    paths = list(itertools.product(range(len(transitions)), repeat=len(potentials)))
    steps = np.arange(len(potentials))
    return {p: potentials[steps, p].sum() + transitions[p[:-1], p[1:]].sum() for p in paths}


@pytest.mark.parametrize(("spread", "chain"), [(1, 1), (200, 7), (200, 200), (30, "forbidding")])
def test_the_field_is_that_of_all_paths_enumerated(spread, chain):
    """Masks hide steps at the end, at the start and in the middle. NumPy arrays lose the mask."""
    masks = np.array(
        [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 1], [0, 1, 0, 0], [0] * 4]
    )
    data, layer = Data(1), layers.CRF(3, use_kernel=False, boundary_initializer="random_normal")
    x, tags = data.normal(6, 4, 3) * spread, np.ones((6, 4), int) * (np.arange(4) > 1)
    transitions = data.normal(3, 3) * (1 if chain == "forbidding" else chain)
    if chain == "forbidding":
        transitions[[0, 2, 1], [2, 1, 0]] = -1e4, -1e4, -np.inf
    layer.chain_kernel.assign(transitions)
    outputs = layer(x, mask=ops.convert_to_tensor(masks > 0))
    best, potentials, lengths, kernel = map(ops.convert_to_numpy, outputs)
    logs = ops.convert_to_numpy(text.crf_log_likelihood(potentials, tags, lengths, kernel)[0])
    assert (logs[-1], best[masks == 0].any()) == (0, False)
    for row, is_real in enumerate(masks[:-1] > 0):
        own = x[row, is_real].astype("float64")
        own[0] += layer.left_boundary.numpy()
        own[-1] += layer.right_boundary.numpy()
        scores = enumerated(own, transitions)
        assert tuple(best[row, is_real]) == max(scores, key=scores.get)
        expected = scores[tuple(tags[row, is_real])] - logsumexp(list(scores.values()))
        assert logs[row] == pytest.approx(expected, abs=2e-6 * spread + 1e-5, rel=1e-5)


def test_a_tag_that_does_not_exist_gives_nan():
    logs, _ = text.crf_log_likelihood(np.zeros((2, 2, 3)), [[0, 3], [0, 3]], [2, 1])
    assert np.isnan(ops.convert_to_numpy(logs)).tolist() == [True, False]


@pytest.mark.parametrize("data_init", [True, False])
def test_the_first_step_of_fit_initializes_as_a_plain_call_does(data_init):
    def trained(is_called_first):
        keras.utils.set_random_seed(0)
        layer = layers.WeightNormalization(keras.layers.Dense(1, "tanh"), data_init)
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        if is_called_first:
            model(DATA.reals[:4] + 1)
        model.fit(DATA.reals + 1, DATA.chance, 4, shuffle=False, verbose=0)
        return model

    model, expected = trained(False), ops.convert_to_numpy(trained(True)(DATA.reals))
    for each in (model, reloaded(model), model.layers[0].remove()):
        np.testing.assert_allclose(ops.convert_to_numpy(each(DATA.reals)), expected, atol=1e-5)


def test_a_whole_batch_keeps_its_residual_or_drops_it():
    layer, pair = layers.StochasticDepth(0.8, seed=0), [ops.ones(3), ops.ones(3)]
    draws = [tuple(ops.convert_to_numpy(layer(pair, training=True))) for _ in range(100)]
    assert set(draws) == {(1, 1, 1), (2, 2, 2)}
    assert 70 < draws.count((2, 2, 2)) < 90


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.StochasticDepth(80), "survival_probability=80"),
        (lambda: layers.StochasticDepth()(keras.Input((2,))), "shortcut, residual"),
        (lambda: layers.GroupNormalization(2, axis=0)(DATA.reals), "axis=0"),
        (lambda: layers.WeightNormalization(keras.layers.ReLU())(DATA.reals), "layer=ReLU"),
        (lambda: text.crf_decode(np.zeros((1, 2, 3)), np.eye(2), [2]), r"\(3, 3\)"),
        (lambda: text.crf_unary_score(np.zeros((1, 2, 3)), [2], np.zeros((1, 2, 3))), "one-hot"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_weight_that_is_set_after_the_build_gives_the_first_length():
    inner = keras.layers.Dense(3)
    wrapped = layers.WeightNormalization(inner, data_init=False)
    model, kernel = keras.Sequential([keras.Input((4,)), wrapped]), 3 * DATA.reals[:4, :3]
    inner.set_weights([kernel, np.zeros(3)])
    np.testing.assert_allclose(model.predict_on_batch(DATA.reals), DATA.reals @ kernel, atol=1e-5)


def test_spectral_normalization_holds_after_training_and_in_a_file():
    keras.utils.set_random_seed(0)
    inner = keras.layers.Dense(3, use_bias=False, kernel_initializer=keras.initializers.Ones())
    model = keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(inner, 5)])
    model.compile(keras.optimizers.SGD(0.001), "mse")
    model.fit(DATA.reals, DATA.logits[:, :3], epochs=2, verbose=0)
    kernel = reloaded(model).predict_on_batch(np.eye(4))
    assert np.linalg.norm(kernel, 2) == pytest.approx(1, abs=0.01)
