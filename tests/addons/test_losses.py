import json

import keras
import numpy as np
import pytest
from keras import ops

from kerasx.addons import losses
from kerasx.models import Supervised
from tests.addons.cases import Data
from tests.addons.contract import JIT, assert_resumes, reloaded
from tests.support import with_gradients

DATA = Data(3)
# Each with its labels. In batches of four, four outputs can also be the pairs' similarities.
LOSSES = {
    "focal": (losses.SigmoidFocalCrossEntropy(alpha=0.4, gamma=1.5), DATA.multi_hot),
    "contrastive": (losses.ContrastiveLoss(0.8), DATA.multi_hot),
    "npairs": (losses.NpairsLoss(), DATA.classes),
    "multilabel": (losses.NpairsMultilabelLoss(), DATA.multi_hot),
    "lifted": (losses.LiftedStructLoss(0.5), DATA.classes % 2),
    "giou": (losses.GIoULoss(), DATA.boxes),
    "pinball": (losses.PinballLoss([0.1, 0.3, 0.5, 0.9]), DATA.chance),
    "kappa": (losses.WeightedKappaLoss(4, "linear"), DATA.one_hot),
}


@pytest.mark.slow
def test_in_a_compiled_model_they_train_and_survive_a_kill_and_a_file(mixed_float16):
    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((4,))
        model = keras.Model(inputs, {n: keras.layers.Dense(4, "sigmoid")(inputs) for n in LOSSES})
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0)
        model.compile(optimizer, {n: loss for n, (loss, _) in LOSSES.items()}, jit_compile=JIT)
        return model

    x, y = DATA.logits, {name: labels for name, (_, labels) in LOSSES.items()}
    model = reloaded(assert_resumes(build, x, y, sample_weight=dict.fromkeys(y, DATA.weights)))
    batch = {name: labels[:4] for name, labels in y.items()}
    logs, predictions = model.test_on_batch(x[:4], batch, return_dict=True), model(x[:4])
    for name, (loss, _) in LOSSES.items():
        expected = ops.convert_to_numpy(loss(batch[name], predictions[name])).mean()
        assert logs[f"{name}_loss"] == pytest.approx(expected, abs=3e-3), name
    assert model.optimizer.iterations.numpy() == 6


@pytest.mark.parametrize("wrap", [lambda network: network, Supervised], ids=["plain", "Supervised"])
def test_fit_logs_an_unreduced_losss_mean_and_descends_its_sum(wrap):
    def step(loss):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "sigmoid")]))
        model.compile(keras.optimizers.SGD(0.1), loss)
        return model.train_on_batch(DATA.logits, DATA.multi_hot), model.get_weights()[0]

    focal = losses.SigmoidFocalCrossEntropy()
    (mean, kernel), (total, expected) = step(focal), step(lambda y, p: ops.sum(focal(y, p)))
    assert mean == pytest.approx(total / 12)
    np.testing.assert_allclose(kernel, expected, atol=1e-6)


def test_masked_steps_do_not_count():
    x = np.where(np.arange(12)[:, None] % 3 > 0, DATA.chances, 0).reshape(2, 6, 4)
    predictions, is_real = keras.layers.Masking()(x), x.any(axis=2)
    for loss in (
        losses.GIoULoss(),
        losses.PinballLoss(),
        losses.SigmoidFocalCrossEntropy(reduction="sum"),
    ):
        y = DATA.softmax.reshape(x.shape)
        assert float(loss(y, predictions)) == pytest.approx(float(loss(y[is_real], x[is_real])))


def test_a_rows_weight_counts_as_copies_of_it_in_a_loss_of_the_whole_batch():
    kappa, copies = losses.WeightedKappaLoss(4), np.arange(12) % 3
    repeated = (np.repeat(each, copies, axis=0) for each in (DATA.one_hot, DATA.softmax))
    assert float(kappa(DATA.one_hot, DATA.softmax, copies)) == pytest.approx(
        float(kappa(*repeated)), 1e-5
    )
    first = losses.NpairsLoss()([0, 1], [[0.0, 0.0], [9.0, 0.0]], [2, 0])
    assert float(first) == pytest.approx(np.log(2))


def test_configs():
    for loss, labels in LOSSES.values():
        copy = keras.losses.deserialize(json.loads(json.dumps(keras.losses.serialize(loss))))
        values = [ops.convert_to_numpy(each(labels[:4], DATA.softmax[:4])) for each in (copy, loss)]
        np.testing.assert_array_equal(*values)


def test_flat_labels_go_with_one_column_of_predictions():
    for function in (
        losses.sigmoid_focal_crossentropy,
        losses.contrastive_loss,
        losses.pinball_loss,
    ):
        flat, column = (function(y, DATA.chance) for y in (DATA.binary[:, 0], DATA.binary))
        np.testing.assert_array_equal(ops.convert_to_numpy(flat), ops.convert_to_numpy(column))


def test_degenerate_batches_have_finite_values_and_gradients():
    assert tuple(losses.giou_loss(DATA.boxes[:1], DATA.other_boxes[:1]).shape) == (1,)
    zeros = np.zeros((4, 4), "float32")
    for loss, labels, predictions in [
        (losses.GIoULoss(), zeros, zeros),
        (losses.SigmoidFocalCrossEntropy(gamma=0.5), zeros, zeros),
        (losses.NpairsMultilabelLoss(), zeros, zeros),
        (losses.LiftedStructLoss(), np.arange(4), DATA.reals[:4]),
        (losses.LiftedStructLoss(), np.zeros(4), DATA.reals[:4]),
    ]:
        found = with_gradients(lambda each, f=loss, y=labels: f(y, each), predictions)
        assert all(np.isfinite(each).all() for each in found), loss.name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.SigmoidFocalCrossEntropy(gamma=-1), "gamma=-1"),
        (lambda: losses.sigmoid_focal_crossentropy(DATA.classes[:, None], DATA.chances), "one-hot"),
        (lambda: losses.GIoULoss("ciou"), "mode='ciou'"),
        (lambda: losses.giou_loss(DATA.chance, DATA.chance), "4 numbers"),
        (lambda: losses.PinballLoss(90), "tau=90"),
        (lambda: losses.npairs_loss(DATA.classes, DATA.reals), "similarities"),
        (lambda: losses.WeightedKappaLoss(3)(DATA.one_hot, DATA.softmax), r"\(batch, 3\)"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
