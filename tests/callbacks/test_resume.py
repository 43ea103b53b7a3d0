"""Runs that are interrupted between epochs."""

import copy
import random
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import KerasxWarning, checkpoints, freeze, unfreeze
from kerasx.callbacks import ModelCheckpoint
from tests import children
from tests.support import (
    VALIDATION,
    At,
    Crash,
    Scripted,
    X,
    Y,
    batches,
    bits,
    classifier,
    files_under,
    in_process,
    linear,
    only_on,
    outcome,
    restart,
    stop_at,
    train,
)


def assert_resumes(make_model, make_arguments=dict, epochs=3):
    """The restarted script has another seed, so only the checkpoint can make the runs agree."""
    whole = make_model(0)
    train(whole, "whole", epochs=epochs, **make_arguments())
    with pytest.raises(Crash):
        train(make_model(0), after=[At(epoch=epochs - 2)], epochs=epochs, **make_arguments())
    resumed = make_model(1)
    train(resumed, epochs=epochs, **make_arguments())
    assert outcome(resumed) == outcome(whole)
    return resumed


@pytest.mark.slow
def test_a_process_killed_twice_ends_like_one_never_killed(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    children.full_run(whole)
    at_once = {"background": False}
    assert in_process(children.full_run, killed, 0, signal.SIGKILL, at_once, batch=13) == -9
    assert checkpoints.current_epoch(killed) == 2
    assert in_process(children.full_run, killed, 1, signal.SIGKILL, epoch=6) == -9
    assert in_process(children.full_run, killed, 2) == 0

    assert children.outcome_in(killed) == children.outcome_in(whole)
    (_, epochs, history), _ = children.outcome_in(killed)
    assert epochs == list(range(8)), "EarlyStopping has ended the run"
    assert history["learning_rate"][-1] < 0.05 * 0.95**8 / 3, "the rate was cut twice"
    best = [bits(keras.models.load_model(run / "best.keras")) for run in (whole, killed)]
    # Seed generators are not in Keras's file.
    assert [each[:6] + each[7:] for each in best] == [best[0][:6] + best[0][7:]] * 2


@pytest.mark.slow
def test_the_checkpoint_leaves_training_as_it_is():
    plain, saved = classifier(), None
    plain.fit(batches(), epochs=3, validation_data=VALIDATION, verbose=0)
    train(saved := classifier(), validation_data=VALIDATION)
    assert outcome(saved) == outcome(plain)


@pytest.mark.slow
def test_loss_scale_averages_and_accumulated_gradients(mixed_float16):
    def make_model(seed):
        inner = keras.optimizers.Nadam(0.01, use_ema=True, gradient_accumulation_steps=3)
        scaled = keras.optimizers.LossScaleOptimizer(inner, 2.0**18, dynamic_growth_steps=4)
        return classifier(seed, scaled)

    model = assert_resumes(make_model)
    assert int(model.optimizer.inner_optimizer.variables[0].numpy()) < 15, "some steps overflowed"
    assert checkpoints.latest("run").step == 15


def test_several_optimizers_in_one():
    def make_model(seed):
        by_path = {".*bias": keras.optimizers.Adafactor(0.01)}
        mapping = keras.optimizers.OptimizerMap(keras.optimizers.RMSprop(), by_path)
        return linear(seed, keras.optimizers.MultiOptimizer(mapping))

    assert_resumes(make_model)


@pytest.mark.slow
def test_swapped_averages():
    assert_resumes(
        lambda seed: linear(seed, keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)),
        lambda: {"before": [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]},
    )


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(5), keras.layers.Dropout(0.2)]

    def call(self, x, training=False):
        return self.parts[1](self.parts[0](x), training=training)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Embedding(2, 3)
        self.block = Block()
        self.head = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])

    def call(self, x, training=False):
        return self.head(self.block(self.embed(keras.ops.cast(x > 0, "int32")), training=training))


def unbuilt(seed):
    keras.utils.set_random_seed(seed)
    model = Subclassed()
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.mark.slow
def test_an_unbuilt_subclassed_model():
    resumed = assert_resumes(unbuilt)
    restart()
    finished = unbuilt(1)
    train(finished)
    assert outcome(finished) == outcome(resumed)
    for_inference = Subclassed()
    checkpoints.restore(for_inference, "run")
    np.testing.assert_array_equal(*(m.predict(X, verbose=0) for m in (for_inference, resumed)))


@only_on("torch")
def test_the_buffers_of_a_wrapped_torch_module():
    import torch

    def make_model(seed):
        keras.utils.set_random_seed(seed)
        module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        wrapper = keras.layers.TorchModuleWrapper(module, output_shape=(None, 1))
        model = keras.Sequential([keras.Input((4,)), wrapper])
        model.compile("adam", "mse")
        return model

    assert_resumes(make_model, lambda: {"validation_data": VALIDATION})


class Draws(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def on_epoch_end(self, epoch, logs=None):
        logs.update(python=random.random(), numpy=np.random.normal(), own=self.rng.random())
        logs["keras"] = float(keras.random.uniform(()))


def test_random_generators_go_on():
    def fit(seed, filepath, epochs):
        restart()
        model, data, draws = linear(seed), batches(), Draws()
        save = ModelCheckpoint(filepath, track=[data, draws.rng])
        return model.fit(data, epochs=epochs, callbacks=[draws, save], verbose=0).history

    fit(0, "run", 1)
    assert fit(1, "run", 2) == fit(0, "whole", 2)


def test_a_run_that_stopped_early_stays_stopped_with_its_best_weights():
    def fit(model):
        stop = keras.callbacks.EarlyStopping("score", 0, 2, mode="min", restore_best_weights=True)
        return train(model, before=[Scripted([3.0, 1.0, 2.0, 2.0, 0.0]), stop], epochs=5)

    first, again = linear(), linear()
    assert fit(first).epoch == [0, 1, 2, 3]
    restart()
    fit(again)
    assert outcome(again) == outcome(first)


def test_a_stop_from_a_later_callback_is_saved_before_the_averages_are_applied():
    def make_model():
        return linear(0, keras.optimizers.SGD(0.05, use_ema=True))

    train(whole := make_model(), "whole")
    train(make_model(), after=[stop_at(epoch=2)], saving={"every_n_epochs": 10})
    assert checkpoints.current_epoch("run") == 2
    train(resumed := make_model())
    assert outcome(resumed) == outcome(whole)


def test_logs_that_a_later_callback_adds_are_in_the_history():
    def fit(filepath, epochs):
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return train(linear(), filepath, after=[halve], epochs=epochs).history

    fit("run", 2)
    assert fit("run", 3) == fit("whole", 3)


@pytest.mark.later_cases("slow", "exhaustive")
@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("crash_after", [1, 3])
def test_csv_rows_are_neither_lost_nor_doubled(append, crash_after):
    def fit(name, *crash):
        data, log = batches(), keras.callbacks.CSVLogger(f"{name}.csv", ";", append=append)
        # The crash comes after the row is written, and before the state is.
        callbacks = [log, *crash, ModelCheckpoint(name, track=[data, log])]
        linear().fit(data, epochs=4, callbacks=callbacks, verbose=0)
        return Path(f"{name}.csv").read_bytes()

    with pytest.raises(Crash):
        fit("run", At(epoch=crash_after))
    assert fit("run") == fit("whole")


def test_a_later_fit_goes_on_with_the_live_weights():
    model, data = linear(0, keras.optimizers.SGD(0.0, use_ema=True, ema_momentum=0.0)), batches()
    save = ModelCheckpoint("run", track=[data], resume=False)
    model.fit(data, epochs=2, callbacks=[save], verbose=0)
    model.layers[0].bias.assign([7.0])
    assert model.fit(data, epochs=3, callbacks=[save], verbose=0).epoch == [0, 1, 2]
    assert model.layers[0].bias.numpy() == [7.0]
    assert checkpoints.latest("run").step == 25
    assert train(model, "next phase", epochs=1).epoch == [0]
    assert checkpoints.latest("next phase").step == 5


@pytest.mark.slow
def test_a_later_fit_after_an_error_goes_on_from_the_disk():
    train(whole := classifier(), "whole")
    model, data = classifier(), batches()
    save = ModelCheckpoint("run", track=[data])
    with pytest.raises(Crash):
        model.fit(data, epochs=3, callbacks=[save, At(batch=7)], verbose=0)
    model.fit(data, epochs=3, callbacks=[save], verbose=0)
    assert outcome(model) == outcome(whole)


def test_resuming_prints_one_line(capsys):
    for epochs in (1, 2):
        restart()
        linear().fit(X, Y, epochs=epochs, callbacks=[ModelCheckpoint("run")], verbose=0)
    [line] = capsys.readouterr().out.splitlines()
    assert "after epoch 1, at step 2" in line
    assert "epoch-0001-step-00000002" in line
    assert "Not restored" not in line


def test_a_model_that_does_not_fit_changes_nothing():
    def fit(model):
        train(
            model,
            "run/m.keras",
            before=[keras.callbacks.CSVLogger("run/log.csv")],
            epochs=1,
            saving={"resume": "always"},
        )

    fit(classifier())
    files = files_under("run")
    restart()
    wider = classifier(width=7)
    weights = wider.get_weights()
    with pytest.raises(checkpoints.CheckpointError, match=r"kernel.*\(4, 7\), and \(4, 6\)"):
        fit(wider)
    other_optimizer = classifier(1, keras.optimizers.RMSprop())
    weights += other_optimizer.get_weights()
    with pytest.raises(checkpoints.CheckpointError, match="RMSprop optimizer doesn't fit"):
        fit(other_optimizer)
    np.testing.assert_equal(wider.get_weights() + other_optimizer.get_weights(), weights)
    assert files_under("run") == files


@pytest.mark.slow
@pytest.mark.later_cases("exhaustive")
@pytest.mark.parametrize("inputs", [[keras.Input((4,))], []], ids=["built", "unbuilt"])
def test_an_edited_frozen_set_applies_and_slots_stay_with_their_variables(inputs):
    def make_model(frozen):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(4, name=name) for name in "abc"]
        layers[frozen].trainable = False
        model = keras.Sequential([*inputs, *layers, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    def script(model, filepath, *others):
        # The callback's own change is no edit, and must outlast the restarts.
        others = [At(lambda: freeze(model, "c"), batch=1), *others]
        train(model, filepath, after=others, saving={"resume": "always", "save_freq": 1})
        return outcome(model)

    whole = make_model(0)
    swap = At(lambda: [freeze(whole, "b"), unfreeze(whole, "a")], batch=3)
    expected = script(whole, "whole", swap)
    for frozen, batch in [(0, 3), (1, 4)]:
        with pytest.raises(Crash):
            script(make_model(frozen), "run", At(batch=batch))
    assert script(make_model(1), "run") == expected


def test_an_edited_learning_rate_is_named(capsys):
    train(linear(0, keras.optimizers.SGD(0.1)), epochs=1)
    assert len(train(linear(0, keras.optimizers.SGD(0.02)), epochs=2).epoch) == 2
    assert (
        "new run, as the script has changed: learning_rate: 0.1 -> 0.02." in capsys.readouterr().out
    )


def test_a_copy_of_a_used_callback_starts_clean():
    data = batches()
    save = ModelCheckpoint("run", track=[data])
    linear().fit(data, epochs=1, callbacks=[save], verbose=0)
    twin = copy.deepcopy(save)
    assert twin.model is None
    assert linear().fit(twin.track[0], epochs=2, callbacks=[twin], verbose=0).epoch == [0, 1]


class Counting(keras.Layer):
    def build(self, input_shape):
        import tensorflow as tf

        self.calls = tf.Variable(0.0, trainable=False)

    def call(self, x):
        return x + self.calls.assign_add(0.1)


def test_state_that_keras_does_not_track():
    def make_model(seed):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Reshape((2, 2)), keras.layers.SimpleRNN(1, stateful=True)]
        layers += [Counting()] if keras.backend.backend() == "tensorflow" else []
        model = keras.Sequential([keras.Input((4,), batch_size=8), *layers])
        model.compile("sgd", "mse")
        return model

    assert_resumes(make_model, lambda: {"data": batches(drop_remainder=True)})


@pytest.mark.slow
def test_a_script_of_several_fits_with_changes_between_them():
    def script(filepath, *crash):
        restart()
        model, data = linear(), batches()
        save = ModelCheckpoint(filepath, track=[data])
        for epochs in (1, 2, 3, 4):
            model.fit(data, epochs=epochs, callbacks=[save, *crash], verbose=0)
            model.optimizer.learning_rate = model.optimizer.learning_rate / 2
        return outcome(model)

    with pytest.raises(Crash):
        script("run", At(epoch=3))
    resumed = script("run")
    assert resumed == script("whole")


def test_changes_that_keep_every_shape_are_named():
    def make_model(names, optimizer):
        model = keras.Sequential(
            [keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)]
        )
        model.compile(optimizer, "mse")
        return model

    make_model("ab", "adam").fit(X, X, callbacks=[ModelCheckpoint("run")], verbose=0)
    with pytest.warns(KerasxWarning, match="swapped places"):
        checkpoints.restore(make_model("ba", "adam"), "run")
    with pytest.warns(KerasxWarning, match="was Adam. Its state goes to Lamb"):
        checkpoints.restore(make_model("ab", "lamb"), "run")


def test_a_logged_object_comes_back_as_text():
    for epochs in (2, 3):
        history = train(linear(), before=[Scripted([range(2)] * 3)], epochs=epochs).history
    assert history["score"] == ["range(0, 2)", "range(0, 2)", range(2)]
