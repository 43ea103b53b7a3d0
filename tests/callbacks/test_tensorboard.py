import copy
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers.schedules import PolynomialDecay

import kerasx
from kerasx import KerasxWarning
from kerasx.callbacks import EvaluateEvery, ModelCheckpoint, StopAt, TensorBoard, TensorBoardFix
from kerasx.losses import Combined
from tests.events import all_steps, curves, everything, steps
from tests.support import (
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


def test_tags_folders_and_values_are_those_of_keras():
    arguments = {"histogram_freq": 2, "write_images": True, "update_freq": 2, "embeddings_freq": 1}
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(3, 2)])
    model.compile("sgd", "mse", metrics=["mae"])
    boards = [
        keras.callbacks.TensorBoard("stock", **arguments),
        TensorBoardFix("ours", **arguments),
    ]
    model.fit(Y, X[:, :2], 10, 3, 0, boards, validation_data=(Y, X[:, 2:]))
    for folder in ("train", "validation"):
        stock, ours = curves(f"stock/{folder}"), curves(f"ours/{folder}")
        assert set(ours) - {"batch_learning_rate"} == set(stock)
        for tag, points in stock.items():
            assert [step for step, _ in ours[tag]] == [step for step, _ in points]
            if tag.endswith("histogram"):
                np.testing.assert_allclose(ours[tag][0][1], points[0][1], atol=1e-6)
            elif tag != "keras":
                assert ours[tag] == points
    for name in ("projector_config.pbtxt", "train/keras_embedding.ckpt-2.weights.h5"):
        assert Path("ours", name).stat().st_size == Path("stock", name).stat().st_size


def test_steps_and_epochs_go_on_over_fits_and_cycles():
    model, board = linear(), TensorBoard("logs", update_freq=3, write_steps_per_second=True)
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


@only_on("tensorflow")
def test_profile():
    linear().fit(batches(), callbacks=[TensorBoard("logs", profile_batch=(2, 3))], verbose=0)
    assert len(list(Path("logs/train/plugins/profile").rglob("*.xplane.pb"))) == 1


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
