from pathlib import Path

import keras
import numpy as np
import pytest
from keras import optimizers

from kerasx import KerasxWarning, decay_rates, freeze, scale_rates, unfreeze
from kerasx.callbacks import FreezeSchedule
from kerasx.models import Supervised
from tests.rates.models import EAGERLY, NAMES, TARGETS, assert_close, fit, network
from tests.support import At, Crash, X, outcome, restart, train

FACTORS = {"stem|block": 0.1, "stem": 0.01, "head/bias": 3}
BY_VARIABLE = [0.01, 0.01, 0.1, 0.1, 0.1, 0.1, 1, 3]
exhaustive = [pytest.mark.slow, pytest.mark.exhaustive]


def with_parameter_groups(weights, name, rates, clip=None, **arguments):
    torch = pytest.importorskip("torch")
    values = [torch.tensor(each, requires_grad=True) for each in weights]
    optimizer = getattr(torch.optim, name)([{"params": [each]} for each in values], **arguments)
    for rate in rates:
        for group, factor in zip(optimizer.param_groups, BY_VARIABLE, strict=True):
            group["lr"] = rate * factor
        x = torch.tensor(X)
        for index in (0, 2, 4):
            x = torch.tanh(x @ values[index] + values[index + 1])
        optimizer.zero_grad()
        ((x @ values[6] + values[7] - torch.tensor(TARGETS)) ** 2).mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(values, clip)
        optimizer.step()
    return [each.detach().numpy() for each in values]


def adamw(rate=0.02, **arguments):
    return optimizers.AdamW(rate, weight_decay=0.5, epsilon=1e-12, **arguments)


ADAMW = {"name": "AdamW", "weight_decay": 0.5, "eps": 1e-12, "rates": [0.02] * 4}
HALVING = {**ADAMW, "rates": [0.02, 0.01, 0.005, 0.0025]}
CASES = {
    "clipped": (lambda: adamw(global_clipnorm=0.1), {**ADAMW, "clip": 0.1}),
    "scheduled": (lambda: adamw(optimizers.schedules.ExponentialDecay(0.02, 1, 0.5)), HALVING),
    "scaled loss": (lambda: optimizers.LossScaleOptimizer(adamw()), ADAMW),
    "momentum": (
        lambda: optimizers.SGD(0.1, 0.9),
        {"name": "SGD", "momentum": 0.9, "rates": [0.1] * 4},
    ),
    "RMSprop": (
        lambda: optimizers.RMSprop(0.01, epsilon=1e-20),
        {"name": "RMSprop", "alpha": 0.9, "eps": 1e-20, "rates": [0.01] * 4},
    ),
}


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    ("case", "wrap"),
    [
        *((case, lambda model: model) for case in list(CASES)[:2]),
        ("scaled loss", Supervised),
        *(pytest.param(case, lambda model: model, marks=exhaustive) for case in list(CASES)[2:]),
    ],
)
def test_it_equals_pytorch_s_parameter_groups(case, wrap):
    make, reference = CASES[case]
    model = network(make(), wrap)
    expected = with_parameter_groups(model.get_weights(), **reference)
    scale_rates(model, FACTORS)
    fit(model, 4)
    assert_close(model.get_weights(), expected)


def test_it_goes_with_callbacks_that_set_the_rate_and_with_averages():
    model = network(adamw(use_ema=True, ema_momentum=0.0), **EAGERLY)
    rates = [0.02, 0.02, 0.01, 0.005]
    expected = with_parameter_groups(model.get_weights(), **{**ADAMW, "rates": rates})
    scale_rates(model, FACTORS)
    halve = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=99)
    assert fit(model, 4, callbacks=[halve]).history["learning_rate"] == pytest.approx(rates)
    assert_close(model.get_weights(), expected)


def test_it_goes_with_accumulation():
    model = network(adamw(gradient_accumulation_steps=2))
    expected = with_parameter_groups(model.get_weights(), **ADAMW)
    scale_rates(model, FACTORS)
    fit(model, 8)
    assert_close(model.get_weights(), expected)


ALL = [
    each
    for each in vars(optimizers).values()
    if isinstance(each, type) and issubclass(each, optimizers.Optimizer)
    if each.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


@pytest.mark.parametrize("kind", [pytest.param(each, marks=exhaustive) for each in ALL])
def test_one_factor_for_all_is_that_much_of_the_rate(kind):
    scaled, plain = (network(kind(rate, weight_decay=0.1), **EAGERLY) for rate in (0.04, 0.01))
    scale_rates(scaled, {".*": 0.25})
    for model in (scaled, plain):
        fit(model, 3)
    assert_close(scaled.get_weights(), plain.get_weights(), 1e-6)


def updates_of(model):
    """The largest change of each layer's kernel in one step."""
    before = model.get_weights()[::2]
    fit(model)
    return [np.abs(a - b).max() for a, b in zip(model.get_weights()[::2], before, strict=True)]


@pytest.mark.slow
def test_factors_outlast_freezing_and_compiling_and_the_file_is_keras_s():
    model = network(optimizers.Lion(0.01))
    fit(model)
    decay_rates(model, r"block\d", 0.5)
    freeze(model, "stem|block1")
    assert_close(updates_of(model), [0, 0, 0.005, 0.01])
    unfreeze(model)
    scale_rates(model.get_layer("head"), {"kernel": 2})
    assert_close(updates_of(model), [0.00125, 0.0025, 0.005, 0.02])
    model.compile(optimizers.Lion(0.1), "mse")
    assert_close(updates_of(model), [0.0125, 0.025, 0.05, 0.2])
    with pytest.warns(KerasxWarning, match="built around"):
        model(keras.Input((4,)))
    model.save("m.keras")
    assert b"kerasx" not in Path("m.keras").read_bytes()
    assert len(keras.models.load_model("m.keras").optimizer.variables) == 10


def test_groups_go_by_the_matched_text_in_the_model_s_order():
    def dense(name):
        return keras.layers.Dense(2, name=name)

    def block(name):
        return keras.Sequential([dense("dense")], name=name)

    parts = [dense("embedding"), block("block9_a"), block("block9_b"), dense("merge")]
    parts += [block("block10"), dense("norm")]
    model = keras.Sequential([keras.Input((2,)), keras.Sequential(parts, name="backbone")])
    model.compile("sgd", "mse")
    report = decay_rates(model, r"block\d+", 0.5)
    assert list(report.factors.values())[::2] == [0.125, 0.25, 0.25, 0.25, 0.5, 1]
    report = decay_rates(model, parts[1:3], 0.5)
    assert list(report.factors.values())[::2] == [0.125, 0.25, 0.5, 1, 1, 1]
    assert "3 times the rate: backbone/norm/bias" in str(scale_rates(model, {"norm/bias": 3}))


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: scale_rates(model, {"head": 2, "blok": 2}), "'blok'.*nearest are: block"),
        (lambda model: scale_rates(model, {"head": -1}), "at least 0. Received: -1"),
        (lambda model: scale_rates(model, 0.1), "factors=0.1"),
        (lambda model: decay_rates(model, "bias", 0.5), "layers, not variables"),
        (lambda model: decay_rates(model, "block", "0.5"), "`factor` must be a number"),
        (lambda model: scale_rates(keras.Sequential(), {"head": 2}), "compiled"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    with pytest.raises(ValueError, match=message):
        call(model := network())
    assert set(scale_rates(model, {"stem": 1}).factors.values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda model: model, pytest.param(Supervised, marks=exhaustive)])
def test_stages_with_factors_resume_in_mixed_precision(mixed_float16, wrap):
    def script(folder, *others):
        restart()
        model = network(optimizers.Adam(0.01), wrap)
        decay_rates(model, r"block\d", 0.5)
        stages = FreezeSchedule({0: NAMES[:2], 1: []})
        train(model, folder, before=[stages], after=others, saving={"save_freq": 1})
        return outcome(model)

    with pytest.raises(Crash):
        script("parts", At(batch=7))
    assert script("parts") == script("whole")


def test_edited_factors_apply_when_a_run_goes_on():
    scale_rates(model := network(optimizers.Lion(0.01), **EAGERLY), {"stem": 0.5})
    train(model, epochs=1)
    scale_rates(model := network(optimizers.Lion(0.01), **EAGERLY), {"head": 0.25})
    assert train(model, epochs=2, saving={"resume": "always"}).epoch == [0, 1]
    assert_close(updates_of(model), [0.01, 0.01, 0.01, 0.0025])
