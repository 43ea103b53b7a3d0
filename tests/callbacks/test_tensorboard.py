import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers.schedules import PolynomialDecay

import kerasx
from kerasx import KerasxWarning
from kerasx.callbacks import EvaluateEvery, ModelCheckpoint, StopAt, TensorBoard, TensorBoardFix
from kerasx.losses import Combined
from tests.events import all_steps, curves, everything, pixels, steps
from tests.support import (
    ROOT,
    VALIDATION,
    At,
    Crash,
    X,
    Y,
    batches,
    files_under,
    in_process,
    kill,
    linear,
    only_on,
    train,
)


def test_steps_and_epochs_go_on_over_fits_and_cycles():
    model, board = linear(), TensorBoardFix("logs", update_freq=3, write_steps_per_second=True)
    for _ in range(2):
        model.fit(X, Y, 10, epochs=2, callbacks=[board], verbose=0)
    board = copy.deepcopy(board)
    kerasx.fit_cycles(model, lambda cycle: (X, Y), 2, batch_size=10, callbacks=[board], verbose=0)
    assert steps("batch_loss") == steps("batch_steps_per_second") == list(range(3, 25, 3))
    assert steps("epoch_loss") == steps("epoch_steps_per_second") == list(range(6))
    loss = model.evaluate(X, Y, callbacks=[board], verbose=0)
    assert curves("logs/validation") == {"evaluation_loss_vs_iterations": [(24, loss)]}


def logged_run(folder, kill_at=None, steps=None, save_freq=4):
    """The killer and a writer of summaries come last, so that they act after each save."""
    writer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: kerasx.summary.scalar("begin", epoch),
        on_epoch_end=lambda epoch, logs: kerasx.summary.scalar("end", epoch),
    )
    after = [TensorBoard(f"{folder}/logs", histogram_freq=1, update_freq=1), writer]
    after += [EvaluateEvery(VALIDATION, 3, at_start=True), StopAt(steps=steps or 99)]
    after += [At(kill, batch=kill_at)]
    keras.backend.clear_session()  # For the weights' names.
    saving = {"save_freq": save_freq, "background": False, "metadata": {"note": "größer"}}
    train(linear(), folder, after=after, saving=saving, epochs=4, validation_data=VALIDATION)


@pytest.mark.slow
def test_killed_and_paused_runs_leave_the_curves_of_an_uninterrupted_one():
    logged_run("whole")
    assert '"note": "größer"' in curves("whole/logs/train")["metadata"][0][1].decode()
    # Saves are at steps 4, 8 and 12, and epochs end at 5 and 10.
    for kill_at in (7, 7):
        assert in_process(logged_run, "parts", kill_at) == -signal.SIGKILL
    assert steps("epoch_loss", "parts/logs/train") == [0, 1]
    logged_run("parts", steps=13)
    logged_run("parts")
    assert everything("parts/logs") == everything("whole/logs")


def test_another_run_in_the_same_folder_is_hidden_and_not_deleted():
    model = linear()
    model.fit(X, Y, 10, 2, 0, [keras.callbacks.TensorBoard("logs", update_freq=1)])
    train(model, after=[TensorBoard("logs", update_freq=1)], epochs=1)
    before = files_under("logs")
    assert steps("batch_loss") == [1, 2, 3, 4, 5]
    with pytest.warns(KerasxWarning, match="its own `log_dir`"):
        train(model, "next", after=[TensorBoard("logs")], epochs=1)
    assert before.items() <= files_under("logs").items()


def test_a_live_reader_drops_the_abandoned_steps_and_a_torn_record_is_cut():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    with pytest.raises(Crash):
        train(linear(), after=[TensorBoard("logs", update_freq=1), At(batch=8)])
    reader = EventAccumulator("logs/train").Reload()
    [path] = Path("logs/train").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    train(linear(), after=[TensorBoard("logs", update_freq=1)], epochs=2)
    assert [each.step for each in reader.Reload().Tensors("batch_loss")] == list(range(1, 11))
    assert all_steps()["batch_loss"] == list(range(1, 11))


def test_rates_and_loss_weights():
    combined = Combined({"a": "mse", "b": "mae"}, [2.0, PolynomialDecay(0.0, 10, 1.0)])
    for folder, model in {"plain": linear(), "wrapped": kerasx.models.Supervised(linear())}.items():
        rate = PolynomialDecay(0.01, 10, 0.0)
        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(rate), 8.0, 3)
        model.compile(scaled, combined)
        callbacks = [TensorBoard(folder, update_freq=2), combined.callback()]
        model.fit(batches(), callbacks=callbacks, verbose=0)
        found = curves(f"{folder}/train")
        np.testing.assert_allclose(found["batch_learning_rate"], [(2, 0.008), (4, 0.006)], 1e-6)
        np.testing.assert_allclose(found["batch_b_weight"], [(2, 0.2), (4, 0.4)], 1e-6)
        assert found["batch_loss_scale"] == [(2, 8), (4, 16)]
        assert found["epoch_a_weight"] == [(0, 2)]


def test_each_named_optimizer_has_its_rate():
    generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4)])
    model = kerasx.models.Adversarial(generator, linear(), 2)
    rates = {"generator": 0.5, "discriminator": 0.25}
    model.compile({name: keras.optimizers.SGD(rate) for name, rate in rates.items()})
    model.fit(X, callbacks=[TensorBoard("logs", update_freq=2)], verbose=0)
    for name, rate in rates.items():
        assert curves()[f"batch_learning_rate_{name}"] == [(2, rate)]


@only_on("torch")
def test_profile_on_torch_is_a_warning():
    with pytest.warns(KerasxWarning, match="profile_batch"):
        board = TensorBoard("logs", profile_batch=2)
    linear().fit(batches(), callbacks=[board, ModelCheckpoint("run")], verbose=0)
    assert steps("epoch_loss") == [0]


@pytest.mark.parametrize(
    "argument", [{"update_freq": 0}, {"update_freq": "step"}, {"log_dir": None}], ids=str
)
def test_bad_arguments(argument):
    [(name, value)] = argument.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        TensorBoard(**argument)


def test_a_restart_by_initial_epoch_hides_no_epochs():
    linear().fit(X, Y, epochs=2, callbacks=[TensorBoard("logs")], verbose=0)
    with pytest.warns(KerasxWarning, match="starts at epoch 2"):
        linear().fit(X, Y, epochs=3, initial_epoch=2, callbacks=[TensorBoard("logs")], verbose=0)
    assert steps("epoch_loss") == [0, 1, 2]


def test_weights_with_one_path_have_a_tag_each():
    def tower(name):
        inputs = keras.Input((4,))
        return keras.Model(inputs, keras.layers.Dense(1, name="dense")(inputs), name=name)

    inputs, left, right = keras.Input((4,)), tower("left"), tower("right")
    again = keras.Model(inputs, left(inputs), name="again")
    model = keras.Model(inputs, left(inputs) + right(inputs) + again(inputs))
    model.compile("sgd", "mse")
    model.fit(X, Y, callbacks=[TensorBoard("logs", 1, write_images=True)], verbose=0)
    found = curves()
    assert sum(tag.endswith("histogram") for tag in found) == 4
    for each in (left, right):
        [(_, buckets)] = found[f"{each.name}/dense/kernel/histogram"]
        kernel = each.get_weights()[0]
        assert (buckets[0][0], buckets[-1][1]) == (kernel.min(), kernel.max())
        assert steps(f"{each.name}/dense/kernel/image") == [0]


class Counting(TensorBoard):
    """It has state of its own, and writes as the subclasses of Keras's callback do."""

    seen = 0

    def on_train_batch_end(self, batch, logs=None):
        super().on_train_batch_end(batch, logs)
        self.seen += 1
        with self._train_writer.as_default():
            self.summary.scalar("seen", self.seen, step=self._global_train_batch)

    def on_test_batch_end(self, batch, logs=None):
        with self._val_writer.as_default():
            self.summary.scalar("tested", self.seen, step=self._global_test_batch)

    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)
        with self._train_writer.as_default():
            self.summary.scalar("epochs", epoch, step=epoch)


def test_a_subclass_resumes_with_its_attributes_and_its_own_curves():
    def run(*after):
        arguments = {"saving": {"save_freq": 4}, "validation_data": VALIDATION}
        train(linear(), after=[board := Counting("logs"), *after], **arguments)
        return board

    with pytest.raises(Crash):
        run(At(batch=11))
    board = run()
    assert curves()["seen"] == [(step, step) for step in range(1, 16)]
    assert (all_steps()["seen"], all_steps()["epochs"]) == (list(range(1, 16)), [0, 1, 2])
    assert curves("logs/validation")["tested"] == [(1, 5), (2, 10), (3, 15)]
    assert copy.deepcopy(board).seen == 15


def test_a_state_has_no_attribute_that_belongs_to_one_process():
    board, states = TensorBoard("logs", 1, update_freq=1), []
    after = [board, At(lambda: states.append(board.state_dict()), epoch=2)]
    train(linear(), after=after, epochs=2, validation_data=VALIDATION)
    assert states[0]["attributes"] == {"_global_train_batch": 10, "_global_test_batch": 2}


def test_a_loaded_model_keeps_its_evaluations_over_a_restart():
    def run(*after):
        model = keras.saving.load_model("model.keras")
        train(model, after=[TensorBoard("logs"), *after], validation_data=VALIDATION)

    model = linear()
    model.fit(X, Y, 10, 3, 0, [TensorBoard("logs")], validation_data=VALIDATION)
    model.save("model.keras")
    with pytest.raises(Crash):
        run(At(batch=8))
    run()
    assert steps("evaluation_loss_vs_iterations", "logs/validation") == [4, 8, 12, 17, 22, 27]


def test_a_loop_of_the_script_is_told_once_what_is_not_written():
    import tensorflow as tf

    def watch(inputs):
        kerasx.summary.scalar("in a layer", 1)
        return inputs

    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(watch)])
    board = TensorBoard("logs", write_graph=False, update_freq=1)
    hooks = keras.callbacks.CallbackList([board], model=model)
    with pytest.warns(KerasxWarning) as warnings:
        hooks.on_train_begin()
        for batch in range(3):
            hooks.on_train_batch_begin(batch)
            model(X)
            tf.function(lambda: tf.summary.scalar("traced", 1), autograph=False)()
            hooks.on_train_batch_end(batch, {"loss": 1})
            kerasx.summary.scalar("in the loop", batch)
        hooks.on_train_end()
    layer, traced = (str(each.message) for each in warnings if each.category is KerasxWarning)
    assert "'in a layer' is not written" in layer and "`tf.function` is not written" in traced
    assert all_steps() == {"batch_loss": [1, 2, 3], "in the loop": [1, 2, 3]}


@pytest.mark.parametrize("tail", [bytes(40), b"\x05" + bytes(11) + b"\xff" * 9], ids=len)
def test_a_damaged_end_of_an_event_file_is_cut(tail):
    train(linear(), after=[TensorBoard("logs")], epochs=1)
    [path] = Path("logs/train").iterdir()
    path.write_bytes(path.read_bytes() + tail)
    train(linear(), after=[TensorBoard("logs")], epochs=2)
    assert steps("epoch_loss") == [0, 1]


WITHOUT_TENSORFLOW = """
import sys

sys.modules["tensorflow"] = None
import keras, kerasx, numpy as np

class Watched(keras.layers.Dense):
    def call(self, inputs):
        kerasx.summary.scalar("mean", keras.ops.mean(inputs))
        kerasx.summary.histogram("inputs", inputs)
        return super().call(inputs)

for epochs in (1, 2):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(2, 2), Watched(1)])
    model.compile("sgd", "mse")
    board = kerasx.callbacks.TensorBoard("logs", 1, True, True, True, 2, embeddings_freq=1)
    save = kerasx.callbacks.ModelCheckpoint("run", metadata={"note": 1})
    gray = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kerasx.summary.image("gray", np.full((1, 2, 2, 3), 0.5))
    )
    x = np.ones((4, 1))
    model.fit(x, x, 1, epochs, 0, [board, save, gray], validation_data=(x, x))
    kerasx._resume._fits_so_far.by_folder.clear()
model.evaluate(x, x, verbose=0, callbacks=[board])
"""


@only_on("jax", "torch")
def test_tensorflow_need_not_be_installed():
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
    found = curves()
    assert steps("batch_loss") == steps("mean") == steps("inputs") == [2, 4, 6, 8]
    assert steps("epoch_loss", "logs/validation") == [0, 1]
    np.testing.assert_array_equal(pixels(found["gray"][0][1]), np.full((1, 2, 2, 3), 127))
    assert {"keras", "metadata"} < set(found) and Path("logs/projector_config.pbtxt").exists()
