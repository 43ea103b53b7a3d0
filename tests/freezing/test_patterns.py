"""Patterns that are layers, classes or variables, and loading into a changed model."""

import keras
import numpy as np
import pytest

from kerasx import checkpoints, freeze, unfreeze
from kerasx.callbacks import FreezeSchedule
from tests.rates.models import EAGERLY, fit, network
from tests.support import At, Crash, classifier, outcome, restart, same_on_every_backend, train


def test_layers_lists_classes_and_variables():
    model = classifier()
    dense, norm, _, head = model.layers
    assert freeze(model, keras.layers.Dense, exclude=head).layers == [dense.name]
    freeze(model, [[norm], head.kernel])
    assert model.trainable_weights == [head.bias] and not norm.trainable
    assert unfreeze(model, model.layers).frozen_batch_norms == [norm.name]
    assert len(model.trainable_weights) == 4
    with pytest.raises(ValueError, match="no layer of the class 'Conv2D'"):
        freeze(model, keras.layers.Conv2D)
    with pytest.raises(ValueError, match="no such part as 'other'"):
        freeze(model, keras.layers.Dense(1, name="other"))


@pytest.mark.parametrize(
    "only_biases",
    [
        lambda model: freeze(model, ".*", exclude="bias"),
        lambda model: (freeze(model, ".*"), unfreeze(model, ".*bias$")),
        lambda model: freeze(model, "kernel"),
    ],
)
def test_only_biases_train_until_all_is_unfrozen(only_biases):
    only_biases(model := network("sgd", **EAGERLY))
    before = model.get_weights()
    fit(model)
    assert [(a != b).any() for a, b in zip(before, model.get_weights(), strict=True)] == [
        False,
        True,
    ] * 4
    unfreeze(model)
    assert len(model.trainable_weights) == 8


def test_only_lora_trains():
    (model := network()).get_layer("block1").enable_lora(2)
    freeze(model, ".*")
    assert "'lora' matched 2 variables: block1/lora_kernel_a" in str(unfreeze(model, "lora"))
    assert [each.name for each in model.trainable_weights] == ["lora_kernel_a", "lora_kernel_b"]
    unfreeze(model)
    assert len(model.trainable_weights) == 9
    unfreeze(model, "kernel")
    freeze(model, ".*", exclude="(a|.*)lora|head")
    assert len(model.trainable_weights) == 4


def test_a_long_report_names_every_block():
    names = [f"layer_{block}_{part}" for block in range(14) for part in ("query", "key", "value")]
    layers = [keras.layers.Identity(name=name) for name in ["embedding", *names]]
    text = str(freeze(keras.Sequential([keras.Sequential(layers, name="net")]), "net"))
    assert "net/embedding" in text and all(f"net/layer_{n}_* (3)" in text for n in range(14))
    assert max(map(len, text.splitlines())) <= 100


@same_on_every_backend
def test_a_schedule_with_exclusions_prints_its_stages_and_resumes(capsys):
    def script(folder, *others):
        restart()
        model = network(**EAGERLY)
        stages = {0: keras.layers.Dense, 1: model.layers[:1], 2: []}
        train(model, folder, before=[FreezeSchedule(stages, exclude="bias")], after=others)
        assert len(model.trainable_weights) == 8
        return outcome(model)

    expected = script("whole")
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 1: 'Dense' is frozen. 10 of 43 parameters train.",
        "Epoch 2: 'stem' is frozen. 31 of 43 parameters train.",
        "Epoch 3: no pattern is frozen. 43 of 43 parameters train.",
    ]
    with pytest.raises(Crash):
        script("parts", At(epoch=1))
    assert script("parts") == expected


@pytest.mark.parametrize("path", ["run", "base.weights.h5"])
def test_a_base_model_loads_into_one_with_a_new_head_and_lora(path, capsys):
    train(base := network(**EAGERLY), epochs=1)
    base.save_weights("base.weights.h5")
    layers = [keras.layers.Dense(3, name=name) for name in "abc"]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(5, name="new_head")])
    layers[1].enable_lora(2)
    head = model.layers[-1].get_weights()
    with pytest.raises(checkpoints.CheckpointError):
        checkpoints.restore(model, path, weights_only=True)
    loaded = checkpoints.restore(model, path, weights_only=True, skip_mismatch=True)
    for layer, source in zip(layers, base.layers, strict=False):
        np.testing.assert_array_equal(
            keras.ops.convert_to_numpy(layer.kernel), source.get_weights()[0]
        )
    np.testing.assert_equal(model.layers[-1].get_weights(), head)
    assert layers[1].lora_kernel_a.numpy().any()
    assert "new_head" in capsys.readouterr().out and "new_head" in " ".join(loaded.skipped)
    if path == "run":
        assert len(loaded.skipped) == 4 and "lora_kernel_a" in loaded.skipped[0]
        with pytest.raises(checkpoints.CheckpointError, match="doesn't fit"):
            other = keras.Sequential([keras.Input((7,)), keras.layers.Dense(7)])
            checkpoints.restore(other, path, skip_mismatch=True)
