"""Scripts that run with Keras's `TensorBoard` and with kerasx's, and must leave the same logs."""

import copy
import random
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from kerasx.callbacks import TensorBoard
from tests.events import KERAS, curves, pixels, with_executions
from tests.support import VALIDATION, X, Y, bits, linear, only_on

pytestmark = pytest.mark.skipif(KERAS < (3, 15), reason="Keras's callback has changed since")
RARE = [pytest.mark.slow, pytest.mark.exhaustive]
# These are the tags that docs/tensorboard.md lists as kerasx's own.
ADDED = re.compile(r"batch_learning_rate|(batch|epoch)_loss_scale")

TOKENS = (X > 0).astype("int32")
BOARD = {
    "log_dir": ["logs", Path("logs"), "logs/", "./logs/deep [1]/.."],
    "histogram_freq": [0, 1, 2],
    "write_graph": [True, False],
    "write_images": [False, True],
    "write_steps_per_second": [False, True],
    "update_freq": ["epoch", "batch", 2, 7],
    "embeddings_freq": [0, 1, 2],
    "embeddings_metadata": [None, "words.tsv", {"words": "words.tsv"}],
}
COMPILE = {
    "optimizer": [
        lambda: "sgd",
        lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 9), use_ema=True),
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(), 8.0),
    ],
    "metrics": [None, ["mae"]],
    "weighted_metrics": [None, ["mse"]],
    "run_eagerly": [False, False, True],
}
FIT = {
    "batch_size": [8, 16, None],
    "epochs": [2, 3],
    "initial_epoch": [0, 0, 1],
    "shuffle": [True, False],
    "steps_per_epoch": [None, None, 1],
    "sample_weight": [None, np.linspace(0, 1, len(X))],
    "validation": [{}, {"validation_split": 0.2}, {"validation_data": (TOKENS[:9], Y[:9])}],
    "validation_freq": [1, 2, [1, 3]],
    "validation_batch_size": [None, 4],
    "validation_steps": [None, 1],
    "verbose": [0, 2],
}
EVALUATE = {"batch_size": [None, 10], "steps": [None, 1], "return_dict": [False, True]}


class Stock(keras.callbacks.TensorBoard):
    """Keras's callback without two faults that kerasx doesn't share.

    Keras drops an epoch's summaries unless its last batch is a multiple of `update_freq`, and it
    empties `embeddings_metadata` in the first `fit`.
    """

    def on_epoch_end(self, epoch, logs=None):
        self._push_writer(self._train_writer, 0)
        super().on_epoch_end(epoch, logs)
        self._pop_writer()

    def on_test_end(self, logs=None):
        self._pop_writer()
        self._push_writer(self._val_writer, 0)
        super().on_test_end(logs)

    def set_model(self, model):
        metadata, self.embeddings_metadata = (
            self.embeddings_metadata,
            copy.copy(self.embeddings_metadata),
        )
        super().set_model(model)
        self.embeddings_metadata = metadata


def drawn(choices, row):
    """Each argument goes through all its values in turn, in an order that is new each round."""
    return {
        name: random.Random(f"{name} {row // len(values)}").sample(values, len(values))[
            row % len(values)
        ]
        for name, values in choices.items()
    }


def text_model():
    """Its weights have one, two, three and four axes."""
    return keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            layers.Embedding(5, 2, name="words"),
            layers.Conv1D(4, 3, padding="same"),
            layers.Reshape((2, 2, 4)),
            layers.Conv2D(3, 2),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


def run(script, kind, folder, monkeypatch):
    """Returns the weights, the curves by folder and tag, and the names of the other files."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    keras.backend.clear_session(free_memory=False)  # For the weights' names.
    keras.utils.set_random_seed(0)
    weights = [each.tobytes() for each in script(kind).get_weights()]
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    logged = {path.parent for path in files if path.name.startswith("events.")}
    found = {(str(each), tag): points for each in logged for tag, points in curves(each).items()}
    others = {
        re.sub(r"profile/.*/", "profile/", str(path)): path.suffix == ".pbtxt" and path.read_text()
        for path in files
        if not path.name.startswith("events.")
    }
    return weights, found, others


@pytest.fixture
def assert_same_logs(tmp_path, monkeypatch):
    def compare(script):
        stock = run(script, Stock, tmp_path / "stock", monkeypatch)
        weights, found, others = run(script, TensorBoard, tmp_path / "ours", monkeypatch)
        assert (weights, others) == (stock[0], stock[2])
        assert {key for key in found if not ADDED.fullmatch(key[1])} == set(stock[1])
        for (folder, tag), points in stock[1].items():
            assert_same_points(tag, found[folder, tag], points)
        return found

    return compare


def assert_same_points(tag, found, expected):
    if tag == "keras":  # Keras writes the graph again for `evaluate` and `predict`.
        return

    def order(point):
        """Two files of one second have no order, and both may have a value at one step."""
        return point if isinstance(point[1], float) else (point[0], 0.0)

    found, expected = (sorted(each, key=order) for each in (found, expected))
    assert [step for step, _ in found] == [step for step, _ in expected], tag
    for (_, ours), (_, stock) in zip(found, expected, strict=True):
        if tag.endswith("/image"):
            np.testing.assert_array_equal(pixels(ours), pixels(stock), tag)
        elif tag.endswith("/histogram"):
            np.testing.assert_allclose(ours, stock, atol=1e-7, err_msg=tag)
        elif not re.fullmatch(r"\w+_steps_per_second|batch_\d+", tag):
            assert ours == stock, tag


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize("row", [pytest.param(n, marks=RARE if n > 2 else ()) for n in range(24)])
def test_every_argument(row, assert_same_logs):
    def script(kind):
        Path("logs/deep [1]").mkdir(parents=True)
        board, model = kind(**drawn(BOARD, row)), text_model()
        compiling, fitting = drawn(COMPILE, row), drawn(FIT, row)
        model.compile(compiling.pop("optimizer")(), "mse", **compiling)
        model.fit(TOKENS, Y, callbacks=[board], **fitting.pop("validation"), **fitting)
        model.evaluate(TOKENS, Y, verbose=0, callbacks=[board], **drawn(EVALUATE, row))
        model.predict(TOKENS, verbose=0, callbacks=[board])
        return model

    assert ("logs/train", "epoch_loss") in assert_same_logs(script)


def fit(model, *callbacks, **arguments):
    arguments = {"epochs": 2, "validation_data": VALIDATION, **arguments}
    model.fit(X, Y, 10, verbose=0, callbacks=list(callbacks), **arguments)
    return model


def after_load_model(kind):
    fit(linear(), epochs=3, validation_data=None).save("model.keras")
    model = keras.saving.load_model("model.keras")
    model.evaluate(X, Y, verbose=0, callbacks=[kind("before", write_graph=False)])
    return fit(model, kind("logs", update_freq=2))


def with_other_callbacks(kind):
    add = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({"a/b c": 2}))
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    stop = keras.callbacks.EarlyStopping(min_delta=9, restore_best_weights=True)
    return fit(linear(), add, halve, kind("logs", 1), stop, epochs=5)


def with_two_boards(kind):
    return fit(linear(), kind("logs", update_freq=2), kind("other", 1))


def with_two_outputs(kind):
    inputs = keras.Input((4,))
    hidden = layers.BatchNormalization()(inputs)
    model = keras.Model(inputs, {name: layers.Dense(1, name=name)(hidden) for name in "ab"})
    model.compile("sgd", {"a": "mse", "b": "mae"}, metrics={"a": ["mae"]})
    board = kind("logs", 1, update_freq=1)
    model.fit(X, {"a": Y, "b": -Y}, 10, 2, 0, [board], validation_split=0.2)
    return model


def with_a_generator(kind):
    rows = ((X[start : start + 8], Y[start : start + 8]) for start in [0, 8, 16] * 3)
    model = linear()
    model.fit(
        rows, None, None, 2, 0, [kind("logs", update_freq=2)], shuffle=False, steps_per_epoch=3
    )
    return model


def with_an_unbuilt_subclassed_model(kind):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([layers.Dense(2), layers.Dense(1)])

        def call(self, inputs):
            return self.inner(inputs)

    model = Model()
    model.compile("sgd", "mse")
    return fit(model, kind("logs", 1, write_images=True))


def with_a_subclass_that_writes(kind):
    class Board(kind):
        def set_model(self, model):
            super().set_model(model)
            self._val_dir = f"{self.log_dir}/held out"
            with self._train_writer.as_default():
                self.summary.text("note", self._train_dir, step=0)
            self._train_writer.flush()

        def on_train_batch_end(self, batch, logs=None):
            with self._train_writer.as_default():
                self.summary.scalar("number", batch, step=self._global_train_batch)
            super().on_train_batch_end(batch, logs)

        def on_test_end(self, logs=None):
            super().on_test_end(logs)
            with self._val_writer.as_default(self._global_test_batch):
                self.summary.scalar("doubled", 2 * logs["loss"])
            self._val_writer.flush()

        def _collect_learning_rate(self, logs):
            return {**super()._collect_learning_rate(logs), "momentum": 0.9}

        def _log_epoch_metrics(self, epoch, logs):
            super()._log_epoch_metrics(epoch + 10, logs)

        def _log_weights(self, epoch):
            super()._log_weights(epoch)
            with self._train_writer.as_default():
                self.summary.scalar("weights", len(self.model.weights), step=epoch)

    board = Board("logs", histogram_freq=1)
    model = fit(linear(), board)
    model.evaluate(X, Y, verbose=0, callbacks=[board])
    return model


def drive(hooks, model):
    hooks.on_train_begin()
    for epoch in range(2):
        hooks.on_epoch_begin(epoch)
        for batch in range(3):
            hooks.on_train_batch_begin(batch)
            logs = model.train_on_batch(X[batch::3][:12], Y[batch::3][:12], return_dict=True)
            hooks.on_train_batch_end(batch, logs)
        hooks.on_test_begin()
        hooks.on_test_batch_begin(0)
        tested = model.test_on_batch(*VALIDATION, return_dict=True)
        hooks.on_test_batch_end(0, tested)
        hooks.on_test_end(tested)
        hooks.on_epoch_end(epoch, {**logs, "val_loss": tested["loss"]})
    hooks.on_train_end()
    return model


def by_a_list(kind):
    model, board = linear(), kind("logs", 1, write_steps_per_second=True, update_freq=2)
    return drive(keras.callbacks.CallbackList([board], True, model=model, epochs=2), model)


def by_a_list_that_gets_its_model_later(kind):
    hooks = keras.callbacks.CallbackList([kind("logs", update_freq=1)])
    hooks.set_model(model := linear())
    return drive(hooks, model)


def by_a_list_without_a_model(kind):
    board = kind("logs", update_freq=1)
    board.set_model(model := linear())
    return drive(keras.callbacks.CallbackList([board]), model)


def by_the_ends_of_epochs_alone(kind):
    """Many scripts for GANs log this way, with the number of the batch as the epoch."""
    board = kind("logs")
    board.set_model(model := linear())
    for number in (0, 10, 20):
        board.on_epoch_end(number, {"loss": model.train_on_batch(X, Y), "val_score": number})
    board.on_epoch_end(30)
    board.on_train_end(None)
    return model


def by_a_list_for_a_model_with_only_an_optimizer(kind):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.optimizer = optimizers.SGD(0.5)
    hooks = keras.callbacks.CallbackList([kind("logs", 1, update_freq=1)], model=model)
    hooks.on_train_begin()
    hooks.on_train_batch_begin(0)
    hooks.on_train_batch_end(0, {"loss": keras.ops.ones(())})
    hooks.on_epoch_end(0, {"loss": np.float64(2)})
    hooks.on_train_end()
    hooks.on_test_begin()
    hooks.on_test_batch_begin(0)
    hooks.on_test_end({})
    return model


@pytest.mark.later_cases("slow")
@pytest.mark.parametrize(
    "script",
    [
        after_load_model,
        with_a_subclass_that_writes,
        by_a_list,
        by_the_ends_of_epochs_alone,
        by_a_list_for_a_model_with_only_an_optimizer,
        *(
            pytest.param(each, marks=RARE)
            for each in (
                with_other_callbacks,
                with_two_boards,
                with_two_outputs,
                with_a_generator,
                with_an_unbuilt_subclassed_model,
                by_a_list_that_gets_its_model_later,
                by_a_list_without_a_model,
            )
        ),
    ],
)
def test_scripts(script, assert_same_logs):
    assert any(tag == "epoch_loss" for _, tag in assert_same_logs(script))


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("batches", "tag"),
    [(1, "batch_1"), ((3, 6), "batch_6"), pytest.param("7,99", "batch_99", marks=pytest.mark.slow)],
)
def test_a_profile_has_its_trace(batches, tag, assert_same_logs):
    found = assert_same_logs(lambda kind: fit(linear(), kind("logs", profile_batch=batches)))
    assert ("logs/train", tag) in found
    assert len(list(Path("logs/train/plugins/profile").rglob("*.xplane.pb"))) == 1


@with_executions
def test_steps_count_batches_where_keras_counts_otherwise():
    """Keras's `batch_` tags count executions, and its evaluations count updates."""
    results = []
    for kind, folder in [(keras.callbacks.TensorBoard, "stock"), (TensorBoard, "ours")]:
        optimizer = optimizers.SGD(0.05, gradient_accumulation_steps=2)
        model = fit(linear(0, optimizer, steps_per_execution=2), kind(folder, update_freq=1))
        points = curves(f"{folder}/train")["batch_loss"]
        points += curves(f"{folder}/validation")["evaluation_loss_vs_iterations"]
        results.append((bits(model), points))
    (stock_bits, stock), ours = results
    assert ours == (stock_bits, [(2 * step, value) for step, value in stock])
