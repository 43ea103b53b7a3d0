import keras
import numpy as np
import pytest

import kerasx
from kerasx import KerasxWarning, freeze, unfreeze
from kerasx.callbacks import FreezeSchedule
from kerasx.models import Supervised
from tests.models.test_adversarial import gan
from tests.support import VALIDATION, At, Crash, X, Y, batches, bits, outcome, train


@pytest.fixture(scope="module")
def _resnet():
    backbone = keras.applications.ResNet50(weights=None, include_top=False, name="backbone")
    return keras.Sequential(
        [keras.Input((32, 32, 3)), backbone, keras.layers.Dense(2, name="head")]
    )


@pytest.fixture
def resnet(_resnet):
    _resnet.trainable = True
    return _resnet


def training(model):
    return {variable.path.split("/")[-2] for variable in model.trainable_variables}


def test_patterns_reach_names_and_paths_in_resnet(resnet):
    everything = training(resnet)
    report = freeze(resnet, ["conv1", r"backbone/conv2_block[12]"], exclude=".*_bn")
    frozen = everything - training(resnet)
    blocks = [f"conv2_block1_{n}" for n in range(4)] + [f"conv2_block2_{n}" for n in (1, 2, 3)]
    assert frozen == {f"{name}_conv" for name in ["conv1", *blocks]}
    assert report.matches["conv1"] == [f"backbone/conv1_{n}" for n in ("pad", "conv", "relu")]
    trainable = sum(np.prod(variable.shape) for variable in resnet.trainable_weights)
    assert "'conv1' matched 3 layers" in str(report)
    assert f"{trainable:,} of {resnet.count_params():,} parameters train" in str(report)
    freeze(resnet, "backbone")
    assert training(resnet) == {"head"}
    assert resnet.get_layer("backbone").trainable


def test_unfreeze_reaches_below_a_frozen_parent_and_spares_batch_norm(resnet):
    resnet.trainable = False
    unfreeze(resnet, "conv5_block3")
    convolutions = {f"conv5_block3_{n}_conv" for n in (1, 2, 3)}
    assert training(resnet) == training(resnet.get_layer("backbone")) == convolutions
    unfreeze(resnet)
    assert not [name for name in training(resnet) if name.endswith("_bn")]
    unfreeze(resnet, batch_norm=True)
    assert len(resnet.non_trainable_weights) == 2 * 53, "only the moving statistics"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"patterns": ["conv1", "conv1_cnv"]},
            "'conv1_cnv'.*matches no layer.*nearest are: conv1_conv",
        ),
        ({"patterns": "block3_3_bn"}, "nearest are: conv2_block3_3_bn"),
        ({"patterns": "*head"}, r"'\*head'.*no valid regex.*nearest are: head"),
        ({"patterns": ""}, "it is empty"),
        ({"patterns": []}, "must have a pattern"),
        ({"patterns": "conv1", "exclude": "haed"}, "'haed' in `exclude`"),
        ({"patterns": 3}, "a regex, a layer"),
    ],
)
def test_a_bad_pattern_changes_nothing(resnet, arguments, message):
    before = training(resnet)
    with pytest.raises((TypeError, ValueError), match=message):
        freeze(resnet, **arguments)
    assert training(resnet) == before


def test_a_glob_gets_a_warning(resnet):
    with pytest.warns(KerasxWarning, match=r"Did you mean '\^conv1'\?"):
        freeze(resnet, "^conv1*")
    freeze(resnet, [r"conv\d*_block1.*", "conv[12]*"])


class Attending(keras.Model):
    def __init__(self):
        super().__init__()
        self.shared = keras.layers.Dense(2, name="shared")
        self.tower = keras.Sequential([self.shared], name="tower")
        self.attention = keras.layers.MultiHeadAttention(1, 2, name="attention")
        self.head = keras.layers.Dense(1, name="head")

    def call(self, x):
        x = keras.ops.reshape(x, (-1, 2, 2))
        return self.head(self.attention(self.shared(x), self.tower(x))[:, 0])


def test_shared_layers_and_what_an_unbuilt_layer_makes_later():
    model = Attending()
    assert freeze(model, ["tower", "attention"]).layers == ["tower/shared", "attention"]
    model(X)
    assert training(model) == {"head"}
    unfreeze(model, "attention/query")
    assert training(model) == {"head", "query"}


def layered(optimizer, seed=0, wrap=lambda network: network):
    keras.utils.set_random_seed(seed)
    layers = [
        keras.layers.Dense(4, name="first"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dense(4, name="second"),
        keras.layers.Dense(1, name="head"),
    ]
    model = wrap(keras.Sequential([keras.Input((4,)), *layers], name="net"))
    model.compile(optimizer, "mse")
    return model


def weights_of(model, name):
    return getattr(model, "network", model).get_layer(name).get_weights()


def state_of(model):
    variables = model.optimizer.variables
    return [(v.name, v.numpy().tobytes()) for v in variables if "first" not in v.name]


def scaled():
    inner = keras.optimizers.AdamW(0.01, weight_decay=0.5, use_ema=True, ema_momentum=0.9)
    return keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=3)


def split():
    by_path = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.01))
    by_path[".*first.*"] = keras.optimizers.SGD(0.01, momentum=0.9, weight_decay=0.5)
    return keras.optimizers.MultiOptimizer(by_path)


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize(
    ("optimizer", "wrap"), [(scaled, lambda m: m), (split, lambda m: m), (scaled, Supervised)]
)
def test_a_change_within_fit_takes_effect_and_the_rest_keeps_its_state(optimizer, wrap):
    model, seen = layered(optimizer(), wrap=wrap), {}

    def change(function):
        def action():
            before = state_of(watcher.model)
            seen[function] = weights_of(model, "first")
            function(model, "first")
            assert state_of(model) == before

        watcher = At(action, batch=3 if function is freeze else 8)
        return watcher

    model.fit(batches(), epochs=2, callbacks=[change(freeze), change(unfreeze)], verbose=0)
    np.testing.assert_equal(seen[unfreeze], seen[freeze])
    moved = np.abs(weights_of(model, "first")[0] - seen[freeze][0]).max()
    assert 0 < moved < 0.1, "an average that began at zero would have shrunk it"
    assert model.optimizer.iterations.numpy() == 10


def test_between_fits_it_equals_a_model_that_was_compiled_that_way():
    """The two layers have the same shapes, so a stale trace would go unnoticed."""
    model = layered(keras.optimizers.SGD(0.01))
    freeze(model, "first")
    arguments = {"x": X, "y": Y, "validation_data": VALIDATION, "shuffle": False, "verbose": 0}
    model.fit(**arguments)
    reference = layered(keras.optimizers.SGD(0.01))
    reference.set_weights(model.get_weights())
    reference.get_layer("second").trainable = False
    reference.compile(keras.optimizers.SGD(0.01), "mse")
    unfreeze(model, "first")
    freeze(model, "second")
    assert model.fit(**arguments).history == reference.fit(**arguments).history
    np.testing.assert_equal(model.get_weights(), reference.get_weights())


@pytest.mark.slow
def test_one_side_of_a_gan():
    model = gan()
    model.fit(X, verbose=0)
    before = model.generator.get_weights(), model.discriminator.get_weights()
    freeze(model, model.generator.name + "$")
    model.fit(X, verbose=0)
    np.testing.assert_equal(model.generator.get_weights(), before[0])
    assert (model.discriminator.get_weights()[0] != before[1][0]).any()


STAGES = {0: ["first", "norm", "second"], 1: "first", 2: []}


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_schedule_names_all_that_is_frozen_in_each_stage(batch_norm):
    model, seen = layered("sgd"), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(training(model)))
    stages = FreezeSchedule(STAGES, batch_norm=batch_norm)
    model.fit(X, Y, epochs=3, callbacks=[stages, watch], verbose=0)
    norm = {"norm"} if batch_norm else set()
    assert seen == [{"head"}, {"head", "second"} | norm, {"head", "second", "first"} | norm]
    late = layered("sgd")
    late.fit(X, Y, initial_epoch=2, epochs=3, callbacks=[stages], verbose=0)
    assert training(late) == seen[-1]


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("wrap", [lambda m: m, Supervised], ids=["plain", "Supervised"])
def test_a_schedule_resumes_in_any_stage(wrap):
    def fit(filepath, seed, *crash):
        model = layered(scaled(), seed, wrap)
        train(model, filepath, after=[FreezeSchedule(STAGES), *crash], saving={"save_freq": 1})
        return outcome(model)

    for seed, moment in enumerate([{"epoch": 1}, {"batch": 2}]):
        with pytest.raises(Crash):
            fit("run", seed, At(**moment))
    assert fit("run", 2) == fit("whole", 0)


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("names", [{0: "first", 2: None}, {0: "second", 1: None}])
def test_an_edited_schedule_starts_a_new_run(names, capsys):
    def fit(filepath, names, *crash):
        model = layered("sgd")
        stages = {n: model.get_layer(name) if name else [] for n, name in names.items()}
        train(model, filepath, after=[FreezeSchedule(stages), *crash])
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", {0: "first", 1: None}, At(epoch=2))
    assert fit("run", names) == fit("whole", names)
    assert "new run, as the script has changed: FreezeSchedule.stages: " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.later_cases("exhaustive")
@pytest.mark.parametrize(
    ("stages", "frozen"), [({0: "first"}, "first"), ({0: "second", 9: "first"}, "second"), ({}, "")]
)
def test_edits_beside_and_of_a_schedule_apply_when_the_run_goes_on(stages, frozen):
    def fit(stages, batch, is_edited):
        model = layered("sgd")
        if is_edited:
            kerasx.scale_rates(model, {"first": 0.5, "head": 0})
        schedule = [FreezeSchedule(stages)] if stages else []
        saving = {"save_freq": 1, "resume": "always"}
        with pytest.raises(Crash):
            train(model, after=[*schedule, At(batch=batch)], saving=saving)
        return {name: weights_of(model, name)[0].tobytes() for name in ("first", "second", "head")}

    before = fit({0: "first"}, 2, is_edited=False)
    for batch in (1, 5):
        after = fit(stages, batch, is_edited=True)
        assert {name for name in after if after[name] == before[name]} == {frozen, "head"} - {""}
        before = after


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_edit_above_a_finished_fit_reaches_the_one_that_goes_on():
    def script(batch, trains):
        model = layered("sgd")
        model.get_layer("norm").trainable = trains
        model.compile("sgd", "mse")
        saving = {"save_freq": 1, "resume": "always"}
        train(model, epochs=1, saving=saving)
        with pytest.raises(Crash):
            train(model, after=[At(batch=batch)], saving=saving)
        return weights_of(model, "norm")

    before = script(2, trains=True)
    for _ in range(2):
        np.testing.assert_equal(script(1, trains=False), before)


def test_a_schedule_checks_every_stage_before_the_first_batch():
    model = layered("sgd")
    with pytest.raises(ValueError, match=r"'haed' in `stages\[5\]`.*head"):
        model.fit(X, Y, callbacks=[FreezeSchedule({0: "first", 5: "haed"}), At(batch=1)], verbose=0)
    assert "first" in training(model)
    for stages in ({}, {-1: []}, {"0": []}, ["first"]):
        with pytest.raises(ValueError, match="Received"):
            kerasx.callbacks.FreezeSchedule(stages)


def test_lora_stays_lora_and_batch_norm_must_be_asked_for():
    model = layered("sgd")
    model.get_layer("first").enable_lora(2)
    before = list(map(id, model.trainable_variables))
    freeze(model, ".*")
    with pytest.warns(KerasxWarning, match="needs `batch_norm=True`"):
        unfreeze(model, "norm")
    unfreeze(model, batch_norm=True)
    assert list(map(id, model.trainable_variables)) == before


def test_a_models_own_weights():
    model = Attending()
    model.temperature = model.add_weight(())
    model(X)
    assert freeze(model, ".*").trainable_parameters == 0
    assert unfreeze(model).trainable_parameters == model.count_params()


def test_a_step_model_notices_a_flag_that_was_set_by_hand():
    model = layered("adam", wrap=Supervised)
    model.fit(X, Y, verbose=0)
    model.network.get_layer("first").trainable = False
    before = weights_of(model, "first")
    model.fit(X, Y, verbose=0)
    np.testing.assert_equal(weights_of(model, "first"), before)


def test_a_change_through_a_part_equals_one_through_the_whole_within_fit():
    """The layers have the same shapes, so values that JAX hands back could change places."""

    def fit(pick):
        keras.utils.set_random_seed(0)
        part = keras.Sequential([keras.layers.Dense(4, name=name) for name in ("first", "second")])
        model = keras.Sequential([keras.Input((4,)), part])
        freeze(model, "second")
        model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
        seen = {}

        class Swap(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if batch == 1:
                    freeze(pick(model), "first")
                    unfreeze(pick(model), "second")
                    seen.update({name: weights_of(part, name) for name in ("first", "second")})

        second = weights_of(part, "second")
        model.fit(X[:32], X[:32], 8, shuffle=False, callbacks=[Swap()], verbose=0)
        np.testing.assert_equal(seen, {"first": weights_of(part, "first"), "second": second})
        assert (weights_of(part, "second")[0] != second[0]).any()
        return outcome(model)

    assert fit(lambda model: model.layers[0]) == fit(lambda model: model)


def test_a_model_that_shares_layers_follows_and_a_compiled_part_keeps_its_optimizer():
    model = layered("adam")
    model.fit(X, Y, batch_size=64, verbose=0)
    freeze(keras.Model(model.inputs, model.get_layer("first").output), "first")
    before = weights_of(model, "first")
    model.fit(X, Y, batch_size=64, verbose=0)
    np.testing.assert_equal(weights_of(model, "first"), before)
    before = bits(model)
    freeze(keras.Sequential([model]), "net")
    assert bits(model) == before


def test_a_schedule_leaves_alone_what_no_stage_names():
    model = layered("sgd")
    model.get_layer("first").trainable = False
    before = weights_of(model, "first")
    arguments = {"x": X, "y": Y, "batch_size": 64, "epochs": 2, "verbose": 0}
    model.fit(**arguments, callbacks=[FreezeSchedule({0: "second", 1: []})])
    assert training(model) == {"norm", "second", "head"}
    np.testing.assert_equal(weights_of(model, "first"), before)
    with pytest.warns(KerasxWarning, match="epoch 1 changes nothing.*'first' stay frozen"):
        model.fit(**arguments, callbacks=[FreezeSchedule({1: []})])
