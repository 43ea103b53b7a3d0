"""Holds Keras to each private name that kerasx uses."""

import pickle

import keras
import numpy as np
import pytest

from kerasx import _keras_compat as compat
from tests.support import VALIDATION, X, Y, classifier, linear, only_on


def test_a_shadow_is_undone():
    model = linear()
    undo = compat.shadow(model, "train_step", print)
    assert model.train_step is print
    undo()
    assert "train_step" not in vars(model)


def test_the_loop_reads_its_first_epoch_after_on_train_begin_and_calls_the_hook_after_batches():
    model, events = linear(), []
    compat.after_batches(model, lambda: events.append("after batches"))
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: compat.start_at_epoch(model, 2),
        on_train_batch_end=lambda batch, logs: events.append("batch"),
        on_epoch_end=lambda epoch, logs: events.append(epoch),
    )
    model.fit(X, Y, epochs=3, validation_data=VALIDATION, callbacks=[callback], verbose=0)
    assert events == ["batch", "batch", "after batches", "after batches", 2]


def test_state_is_synced_within_an_epoch():
    model, counts = linear(), []

    def count(batch, logs):
        compat.sync_state(model)
        counts.append(int(model.optimizer.iterations.numpy()))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=count)
    model.fit(X, Y, callbacks=[callback], verbose=0)
    assert counts == [1, 2]


def test_building_for_a_batch_and_inferring_modes():
    model = classifier()
    assert not compat.is_fully_built(model)
    compat.build_for_batch(model, (X, Y))
    assert compat.is_fully_built(model)
    modes = [compat.infer_mode(model, name) for name in ("val_loss", "val_accuracy", "other")]
    assert modes == ["min", "max", None]


@only_on("jax")
def test_jax_executions():
    model, counts = linear(steps_per_execution=3), []
    model.make_train_function()
    function = model.train_function

    def first_only(state, iterator):
        execution = next(iterator)
        counts.append(compat.jax_batches_in(execution))
        return function(state, iter([compat.jax_first_batches(execution, 1)]))

    compat.shadow(model, "train_function", first_only)
    model.fit(X, Y, batch_size=8, verbose=0)
    assert counts == [3, 2]
    assert model.optimizer.iterations.numpy() == 2


def test_the_global_seed_state():
    keras.utils.set_random_seed(0)
    assert compat.global_seed_state() is None
    before = compat.global_seed_state(create=True).numpy().copy()
    keras.random.normal(())
    assert (compat.global_seed_state().numpy() != before).any()


def test_tensorflow_internals():
    import tensorflow as tf

    assert tf.random.get_global_generator() is compat.tf_global_generator()
    source = tf.data.Dataset.range(3).shuffle(3)
    assert compat.tf_dataset_inputs(source.repeat(2)) == [source]
    assert "Shuffle" in type(source).__name__
    assert "Repeat" in type(source.repeat(2)).__name__


@pytest.mark.filterwarnings("error:Your input ran out of data")
@pytest.mark.parametrize(
    ("steps_per_epoch", "expected"), [(None, ["one pass", 0, 1, 2]), (2, [0, 1, 2])]
)
def test_the_epoch_loop_consults_the_length(steps_per_epoch, expected):
    class Judge:
        length = 2

        def __init__(self):
            questions.clear()

        def take_one_pass(self):
            questions.append("one pass")
            return True

        def is_over(self, taken):
            questions.append(taken)
            return False

    class Data(keras.utils.PyDataset):
        num_batches = compat.judged_length(2, Judge)

        def __getitem__(self, index):
            return X, Y

    questions = []
    history = linear().fit(Data(), steps_per_epoch=steps_per_epoch, verbose=0)
    assert questions == expected
    assert (compat.judge_of(history.params["steps"]) is None) == bool(steps_per_epoch)
    assert type(Data.num_batches // 2) is type(pickle.loads(pickle.dumps(Data.num_batches))) is int


def test_a_planned_short_epoch_is_silent(recwarn):
    with compat.planned_short_epoch():
        linear().fit(X, Y, batch_size=32, steps_per_epoch=3, verbose=0)
    assert not [each for each in recwarn if "ran out" in str(each.message)]


def test_layers():
    model = classifier()
    assert compat.sublayers(model)[1:] == model.layers
    assert compat.is_graph(model)
    assert compat.is_graph(keras.Model(model.inputs, model.outputs))
    own = [variable for layer in model.layers for variable in compat.own_variables(layer)]
    assert list(map(id, own)) == list(map(id, model.variables))
    assert compat.has_own_build(model.layers[0])
    assert not compat.has_own_build(keras.Layer())
    with compat.name_scope(model):
        assert keras.Variable(0.0, name="v").path == f"{model.name}/v"
    compat.set_own_trainable(model, False)
    assert (model.trainable, model.layers[0].trainable) == (False, True)
    assert getattr(keras.callbacks.SwapEMAWeights(), compat.SWAP_EMA_STATE) is False


def test_optimizers():
    first, second = keras.Variable(np.ones(2, "float32")), keras.Variable(np.ones(3, "float32"))
    inner = keras.optimizers.Adam(0.5)
    optimizer = keras.optimizers.LossScaleOptimizer(inner)
    assert compat.inner_optimizers(optimizer) == [inner]
    assert compat.settable_learning_rate(inner).numpy() == 0.5
    optimizer.build([first])
    compat.unbuild_optimizer(optimizer)
    optimizer.build([second])
    assert compat.optimized_variables(inner)[0] is second
    assert [tuple(v.shape) for v in compat.own_optimizer_variables(inner)] == [(), (), (3,), (3,)]


def test_a_model_that_builds_itself_is_shown_a_batch_before_fit():
    class Seen(Exception):
        pass

    class Model(compat.BuildsItself, keras.Model):
        def _see_data(self, first_batch):
            raise Seen(first_batch())

    model = Model()
    model.compile("sgd", "mse", metrics=["mae"])
    for start in (model.fit, model.evaluate, model.train_on_batch):
        with pytest.raises(Seen) as seen:
            start(X, Y)
        assert seen.value.args[0][0].shape[1] == 4
    assert model.metrics == [compat.loss_tracker(model), compat.compiled_metrics(model)]
    assert float(compat.compiled_loss(model)(X, X + 2)) == pytest.approx(4)
    compat.forget_compiled_objectives(model)
    compat.mark_built(model)
    assert (model.built, model.metrics) == (True, [compat.loss_tracker(model)])


def test_added_losses_scopes_and_masks():
    model = keras.Sequential([keras.layers.Masking(), keras.layers.ActivityRegularization(1.0)])
    model(X)
    with compat.collecting_losses(model) as added:
        outputs = [model(X), model(X)]
    assert len(added) == 2
    mask = compat.get_mask(outputs[0])
    compat.set_mask(other := outputs[0] + 1, mask)
    assert compat.get_mask(other) is mask is not None

    variable = keras.Variable(0.0)
    with keras.StatelessScope() as scope:
        variable.assign(1.0)
        assert compat.current_scope() is scope
    assert list(compat.scope_values(scope)) == [id(variable)]
    assert not compat.is_inferring_shapes()


def test_metrics_of_submodels_and_their_directions():
    inner = linear()
    inner.spread = spread = keras.metrics.Mean(name="spread")
    outer = keras.Sequential([inner])
    assert spread not in outer.metrics
    assert compat.metrics_of_submodels(outer) == [spread]
    assert compat.infer_mode(inner, "spread") is None
    inner.directions = compat.LowerIsBetter([spread])
    assert compat.infer_mode(inner, "spread") == "min"


@only_on("jax")
def test_an_assignment_after_the_last_batch_of_a_stream_is_kept():
    model = linear()

    def assign(batch, logs):
        compat.sync_state(model)
        model.layers[0].bias.assign([7.0])
        compat.keep_assignments(model)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=assign)
    model.fit(((X, Y) for _ in range(2)), shuffle=False, callbacks=[callback], verbose=0)
    assert model.layers[0].bias.numpy() == [7.0]


@only_on("tensorflow", "jax")
def test_steps_can_be_wrapped():
    model, wrapped = linear(), []
    with compat.wrapping_steps(model, lambda step: wrapped.append(step) or step):
        model.make_train_function()
    assert wrapped == [model.train_step]


def test_a_layer_call_is_known_as_one():
    seen = []
    layer = keras.layers.Lambda(lambda inputs: seen.append(compat.is_in_model_call()) or inputs)
    layer(X)
    assert seen[-1] and not compat.is_in_model_call()


def test_tensorboard_hands_over_its_views_of_the_weights():
    class Board(compat.RedirectedTensorBoard):
        def write_weight(self, kind, tag, value, epoch):
            seen.append((kind, tag.split("/", 2)[-1], epoch))

    seen, board = [], Board(histogram_freq=2, write_images=True)
    board.set_model(linear())
    for epoch in (1, 2):
        board.log_weights(epoch)
    kinds = ("histogram", "image")
    assert seen[:2] == [(kind, f"kernel/{kind}", 2) for kind in kinds]


def test_validation_is_split_off_the_end_and_bad_data_is_refused():
    (x, y, _), (x_val, _, weights) = compat.split_for_validation((X, Y, None), 0.25)
    assert (len(x), len(y), weights) == (27, 27, None)
    np.testing.assert_array_equal(x_val, X[27:])
    assert not compat.is_endless(X, Y, None)
    with pytest.raises(ValueError):
        compat.is_endless("text", None, None)


def test_an_optimizer_lists_all_its_slots():
    optimizer = keras.optimizers.Adam()
    optimizer.build(linear().trainable_variables)
    assert len(vars(optimizer)[compat.ALL_SLOTS]) == 2 + 2 * 2
