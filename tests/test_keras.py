"""Holds Keras to each private name that kerasx uses."""

import types

import keras
import numpy as np
import pytest

from kerasx import _keras, explain_nan
from kerasx._keras import _tf_iterators, _tf_sending
from kerasx._keras._added_losses import AddedLosses
from kerasx.callbacks import ModelCheckpoint, RecoverOnNaN
from tests.events import KERAS
from tests.support import BACKEND, X, Y, batches, bits, classifier, linear, only_on, restart


def test_a_shadow_is_undone():
    model = linear()
    undo = _keras.shadow(model, "train_step", print)
    assert model.train_step is print
    undo()
    assert "train_step" not in vars(model)


def test_a_shadow_of_a_name_that_keras_lacks_is_refused():
    with pytest.raises(
        RuntimeError, match=f"Keras {keras.__version__}: its Sequential has no `_gone`"
    ):
        _keras.shadow(linear(), "_gone", print)


def test_the_running_fit_is_found_and_can_be_steered():
    model, events = linear(), []

    class Finder(keras.callbacks.Callback):
        def set_model(self, model):
            self.list = _keras.lists_being_set_up()[-1]

        def on_train_begin(self, logs=None):
            running = _keras.running_fit(self.list)
            running.start_at_epoch(2)
            running.before_validation(events.append)
            events.extend([running.arguments["epochs"], running.training.length])
            events.append(len(running.validation().source))

        def on_epoch_end(self, epoch, logs=None):
            events.append(epoch)

    model.fit(X, Y, 8, 4, 0, [Finder()], validation_split=0.2, validation_freq=2)
    assert events == [4, 4, 8, False, 2, True, 3]
    assert _keras.running_fit(keras.callbacks.CallbackList()) is None


@pytest.mark.parametrize("name", ["_initial_epoch", "_should_eval", "_enumerate_iterator"])
def test_a_keras_that_no_longer_heeds_a_name_is_refused(name, monkeypatch):
    from keras.src.trainers.epoch_iterator import EpochIterator

    def fit(epochs):
        restart()
        linear().fit(X, Y, epochs=epochs, callbacks=[ModelCheckpoint("run")], verbose=0)

    def iterate(self):
        self._epoch_iterator = EpochIterator._enumerate_iterator(self)
        return self

    fit(1)
    if name == "_initial_epoch":
        ignored = property(lambda self: None, lambda self, value: None)
        monkeypatch.setattr(keras.Sequential, name, ignored, raising=False)
    elif name == "_should_eval":
        monkeypatch.delattr(next(n for n in keras.Model.__mro__ if name in vars(n)), name)
    else:
        monkeypatch.setattr(EpochIterator, "__iter__", iterate)
    with pytest.raises(RuntimeError, match=f"doesn't work with Keras {keras.__version__}"):
        fit(2)


def test_a_feed_follows_a_loop_whose_length_is_a_plain_int(monkeypatch):
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    def trained():
        (model := linear()).fit(batches(), epochs=2, verbose=0)
        return bits(model)

    expected, length = trained(), PyDatasetAdapter.num_batches.fget
    monkeypatch.setattr(PyDatasetAdapter, "num_batches", property(lambda self: int(length(self))))
    assert trained() == expected
    monkeypatch.setattr(_keras, "calling_loop", lambda dataset: None)
    with pytest.raises(RuntimeError, match="a Batches can't follow its loop"):
        trained()


def test_batch_hooks_are_deferred_only_if_every_callback_allows_it():
    busy = keras.callbacks.LambdaCallback(on_train_batch_end=print)
    lists = [keras.callbacks.CallbackList(each) for each in ([ModelCheckpoint("run")], [busy])]
    assert list(map(_keras.defers_batches, lists)) == [keras.src.backend.IS_THREAD_SAFE, False]
    assert _keras.implements(busy, "on_train_batch_end")
    assert not _keras.implements(busy, "on_epoch_end")


def test_state_is_synced_within_an_epoch():
    model, counts = linear(), []

    def count(batch, logs):
        _keras.sync_state(model)
        counts.append(int(model.optimizer.iterations.numpy()))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=count)
    model.fit(X, Y, callbacks=[callback], verbose=0)
    assert counts == [1, 2]


def test_building_for_a_batch_and_inferring_modes():
    model = classifier()
    assert not _keras.is_fully_built(model)
    _keras.build_for_batch(model, (X, Y))
    assert _keras.is_fully_built(model)
    modes = [_keras.infer_mode(model, name) for name in ("val_loss", "val_accuracy", "other")]
    assert modes == ["min", "max", None]


@only_on("jax")
def test_jax_executions():
    model, counts = linear(steps_per_execution=3), []
    model.make_train_function()
    function = model.train_function

    def counted(state, iterator):
        items = []
        result = function(state, (items.append(item) or item for item in iterator))
        counts.append(sum(map(_keras.jax_batches_in, items)))
        return result

    _keras.shadow(model, "train_function", counted)
    model.fit(X, Y, batch_size=8, verbose=0)
    assert counts == [3, 2]


def test_the_global_seed_state():
    keras.backend.clear_session(free_memory=False)
    assert _keras.global_seed_state() is None
    before = _keras.global_seed_state(create=True).numpy().copy()
    keras.random.normal(())
    assert (_keras.global_seed_state().numpy() != before).any()


def test_tensorflow_internals():
    import tensorflow as tf

    assert tf.random.get_global_generator() is _keras.tf_global_generator()
    source = tf.data.Dataset.range(3).shuffle(3)
    assert [each.dataset for each in _keras.Pipeline(source.batch(2)).of_kind("Shuffle")] == [
        source
    ]
    late = [_keras.Pipeline(each).has_late_shuffle() for each in (source, source.repeat(2))]
    assert late == [False, True]
    count = tf.Variable(0)
    counting = _keras.Pipeline(source.map(lambda x: tf.numpy_function(abs, [count], tf.int32)))
    assert "PyFunc" in counting.operations() and counting.variables()[0] is count
    tf.random.set_seed(None)
    unseeded = (source.take(1).shuffle(3), tf.data.Dataset.range(3).shuffle(3, seed=1))
    assert [_keras.Pipeline(each).has_unseeded_shuffle() for each in unseeded] == [True, False]


def test_layers():
    model = classifier()
    assert _keras.sublayers(model)[1:] == model.layers
    assert _keras.is_graph(model)
    assert _keras.is_graph(keras.Model(model.inputs, model.outputs))
    own = [variable for layer in model.layers for variable in _keras.own_variables(layer)]
    assert list(map(id, own)) == list(map(id, model.variables))
    assert _keras.has_own_build(model.layers[0])
    assert not _keras.has_own_build(keras.Layer())
    with _keras.name_scope(model):
        assert keras.Variable(0.0, name="v").path == f"{model.name}/v"
    _keras.set_own_trainable(model, False)
    assert (model.trainable, model.layers[0].trainable) == (False, True)


def test_optimizers():
    first, second = keras.Variable(np.ones(2, "float32")), keras.Variable(np.ones(3, "float32"))
    inner = keras.optimizers.Adam(0.5)
    optimizer = keras.optimizers.LossScaleOptimizer(inner)
    assert _keras.inner_optimizers(optimizer) == [inner]
    assert _keras.settable_learning_rate(inner).numpy() == 0.5
    optimizer.build([first])
    _keras.unbuild_optimizer(optimizer)
    optimizer.build([second])
    assert _keras.optimized_variables(inner)[0] is second
    assert [tuple(v.shape) for v in _keras.own_optimizer_variables(inner)] == [(), (), (3,), (3,)]


def test_a_model_that_builds_itself_is_shown_a_batch_before_fit():
    class Seen(Exception):
        pass

    class Model(_keras.BuildsItself, keras.Model):
        def _see_data(self, first_batch):
            raise Seen(first_batch())

    model = Model()
    model.compile("sgd", "mse", metrics=["mae"])
    for start in (model.fit, model.evaluate, model.train_on_batch):
        with pytest.raises(Seen) as seen:
            start(X, Y)
        assert seen.value.args[0][0].shape[1] == 4
    assert model.metrics == [_keras.loss_tracker(model), _keras.compiled_metrics(model)]
    assert float(_keras.compiled_loss(model)(X, X + 2)) == pytest.approx(4)
    _keras.forget_compiled_objectives(model)
    _keras.mark_built(model)
    assert (model.built, model.metrics) == (True, [_keras.loss_tracker(model)])


def test_added_losses_scopes_and_masks():
    model = keras.Sequential([keras.layers.Masking(), keras.layers.ActivityRegularization(1.0)])
    model(X)
    with AddedLosses().collecting(model) as added:
        outputs = [model(X), model(X)]
    assert len(added) == 2
    mask = _keras.get_mask(outputs[0])
    _keras.set_mask(other := outputs[0] + 1, mask)
    assert _keras.get_mask(other) is mask is not None

    variable = keras.Variable(0.0)
    with keras.StatelessScope() as scope:
        variable.assign(1.0)
        assert _keras.current_scope() is scope
    assert list(_keras.scope_values(scope)) == [id(variable)]
    assert not _keras.is_inferring_shapes()


def test_metrics_of_submodels_and_their_directions():
    inner = linear()
    inner.spread = spread = keras.metrics.Mean(name="spread")
    outer = keras.Sequential([inner])
    assert spread not in outer.metrics
    assert _keras.metrics_of_submodels(outer) == [spread]
    assert _keras.infer_mode(inner, "spread") is None
    inner.directions = _keras.LowerIsBetter([spread])
    assert _keras.infer_mode(inner, "spread") == "min"


@only_on("jax")
def test_an_assignment_after_the_last_batch_of_a_stream_is_kept():
    model = linear()

    def assign(batch, logs):
        _keras.sync_state(model)
        model.layers[0].bias.assign([7.0])
        _keras.keep_assignments(model)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=assign)
    model.fit(((X, Y) for _ in range(2)), shuffle=False, callbacks=[callback], verbose=0)
    assert model.layers[0].bias.numpy() == [7.0]


@only_on("tensorflow", "jax")
def test_steps_can_be_wrapped():
    def wrap(step):
        return lambda *arguments: calls.append(None) or step(*arguments)

    model, calls = linear(run_eagerly=True), []
    with _keras.wrapping_steps(model, wrap):
        model.make_train_function()
    model.fit(X, Y, verbose=0)
    assert len(calls) == model.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize("stage", ["train", "test"])
def test_a_step_can_be_replaced_in_one_function(stage):
    model, name, calls = linear(run_eagerly=True), f"{stage}_step", []
    own = getattr(model, name)
    with _keras.replacing_step(model, name, lambda *data: calls.append(None) or own(*data)):
        getattr(model, f"make_{stage}_function")()
    (model.fit if stage == "train" else model.evaluate)(X, Y, verbose=0)
    assert len(calls) == 2
    assert name not in vars(model)


def test_a_layer_call_is_known_as_one():
    seen = []
    layer = keras.layers.Lambda(lambda inputs: seen.append(_keras.is_in_model_call()) or inputs)
    layer(X)
    assert seen[-1] and not _keras.is_in_model_call()


def test_tensorboard_hands_over_the_writing_of_weights():
    class Board(_keras.RedirectedTensorBoard):
        def write_weights(self, epoch):
            seen.append(epoch)

    seen, board = [], Board("logs", histogram_freq=2)
    board.set_model(linear())
    for epoch in (1, 2):
        board.log_weights(epoch)
    assert seen == [2]
    assert board.folders() == {"train": "logs/train", "validation": "logs/validation"}


def test_bad_data_is_refused():
    assert not _keras.is_endless(X, Y, None)
    with pytest.raises(ValueError):
        _keras.is_endless("text", None, None)


def test_an_optimizer_lists_all_its_slots():
    optimizer = keras.optimizers.Adam()
    optimizer.build(linear().trainable_variables)
    assert list(map(len, _keras.slots_by_kind(optimizer).values())) == [2, 2]


def test_an_optimizer_can_take_over_the_clipped_update_and_the_decay():
    class Watching(_keras.SteppedOptimizer):
        def _update_all(self, gradients, variables, learning_rate):
            seen.append((float(gradients[0][0]), variables[0], self._index(variables[0])))

    seen, variable = [], keras.Variable([2.0])
    Watching(0.1, weight_decay=0.5, clipvalue=1.0).apply([keras.ops.full((1,), 3.0)], [variable])
    [(gradient, given, index)] = seen
    assert (gradient, given is variable, index, variable.numpy()[0]) == (1, True, 0, 2)


def test_a_loss_knows_that_it_is_the_compiled_one():
    class Asking(keras.losses.MeanSquaredError):
        def __call__(self, *arguments):
            seen.append(_keras.is_called_as_compiled_loss(self))
            return super().__call__(*arguments)

    seen, model = [], linear()
    model.compile(loss=(loss := Asking()))
    model.compute_loss(X, *[keras.ops.ones((2, 1))] * 2)
    loss(Y, Y)
    assert seen == [True, False]


@only_on("jax")
def test_a_step_takes_a_value_as_an_argument():
    def loss(labels, predictions):
        if (model := _keras.calling_trainer()) is not None:
            _keras.add_step_argument(model, source)
        argument = _keras.argument_for(source)
        return 0 * predictions + (-1 if argument is None else argument)

    source, model = types.SimpleNamespace(), linear()
    model.compile("sgd", loss)
    found = []
    for source.value in np.float32([2, 3]):
        found.append(model.evaluate(X[:8], Y[:8], verbose=0))
    assert found == [2, 3] or (_keras.RELEASE != "3.16" and found == [-1, -1])


def test_what_keras_notes_of_a_model_s_set_up():
    inputs = keras.Input((4,))
    dense = keras.layers.Dense(3)
    model = keras.Model(inputs, dense(inputs) * 0.5)
    model.compile(optimizer := keras.optimizers.AdamW(), "mse", loss_weights=[2.0])
    optimizer.exclude_from_weight_decay([dense.kernel])
    (by_name := keras.optimizers.AdamW()).exclude_from_weight_decay(var_names=["bias"])
    spared = [_keras.is_spared_decay(n, v) for n in (optimizer, by_name) for v in dense.weights]
    assert spared == [True, False, False, True]
    *_, (operation, feeders, _), (_, last_feeders, arguments) = _keras.calls_in(model)
    assert (operation, feeders, last_feeders, arguments[1]) == (dense, [0], [1], 0.5)
    assert _keras.given_arguments(dense)["units"] == 3
    assert _keras.compile_arguments(model)["loss_weights"] == [2.0]
    keras.utils.set_random_seed(5)
    assert _keras.global_seed() == (
        5 if hasattr(keras.src.utils.rng_utils, "get_random_seed") else None
    )


def test_a_shuffle_s_count_is_read_and_set_without_moving_it():
    import tensorflow as tf

    def order(data):
        return list(data.as_numpy_iterator())

    plain, counted = (tf.data.Dataset.range(20).shuffle(20, seed=1) for _ in range(2))
    orders, counter = [order(plain) for _ in range(4)], _tf_iterators.ShuffleCounter(counted)
    assert order(counted) == orders[0]
    count = counter.get()
    counter.pass_over(2)
    assert order(counted) == orders[3]
    counter.set(count)
    assert order(counted) == orders[1]


def test_a_snapshot_of_an_iterator_names_its_shuffles_and_caches():
    import tensorflow as tf

    data = tf.data.Dataset.range(20).cache().shuffle(3, seed=1)
    next(first := iter(data))
    saved = _tf_iterators.snapshot(first)
    assert saved.count(_tf_iterators.SHUFFLE_KEY) == saved.count(_tf_iterators.CACHE_KEY) == 1
    rest = list(map(int, first))
    _tf_iterators.restore(second := iter(data), saved)
    assert list(map(int, second)) == rest


def test_each_step_can_be_guarded_replayed_and_given_a_lower_rate():
    labels, executions = (
        Y.astype("float32"),
        {"steps_per_execution": 2} if KERAS >= (3, 16) or BACKEND != "torch" else {},
    )
    labels[9] = np.nan
    model, reference, recover = linear(**executions), linear(), RecoverOnNaN()
    assert explain_nan(model, X, labels).rows == {"label": [9]}
    model.fit(X[:16], labels[:16], 8, shuffle=False, callbacks=[recover], verbose=0)
    assert recover.events == [(2, "skip", "the label isn't finite in row 1 of the batch")]
    reference.fit(X[:8], labels[:8], 8, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], reference.get_weights()[0], rtol=1e-5)
    undo = _keras.multiply_rate(model.optimizer, 0.5)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.025)
    undo()
    assert not _keras.has_tracked_no_loss(model)
    model.reset_metrics()
    assert _keras.has_tracked_no_loss(model)


@only_on("tensorflow")
def test_tensorflow_tells_whether_its_operations_are_deterministic():
    assert _tf_sending.is_deterministic() is False


def test_what_a_tensorflow_2_model_is_made_of():
    inputs, mean = keras.Input((4,)), keras.metrics.Mean()
    (layer := keras.layers.Dense(3)).tracker = mean
    model = keras.Model(inputs, layer(inputs))
    assert isinstance(model, _keras.FunctionalModel)
    assert _keras.are_inputs_and_outputs((inputs, inputs), {})
    assert not _keras.are_inputs_and_outputs((), {"name": "own"})
    assert _keras.metrics_in_attributes(model) == [mean]
    _keras.track_layer_variable(layer, variable := keras.Variable(0.0))
    assert layer.trainable_weights[-1] is variable
    assert [_keras.is_higher_better(n) for n in (mean, keras.metrics.AUC())] == [None, True]
    labels, scores = keras.ops.zeros((2, 1)), keras.ops.ones((2, 3))
    assert float(_keras.loss_from("mse")(labels, 2 * labels + 2)) == 4
    assert float(_keras.metric_from("accuracy", labels, scores)(labels, scores)) == 1


def test_an_optimizer_takes_a_variable_as_its_rate_and_another_as_its_own():
    optimizer, rate, other = keras.optimizers.SGD(lambda: 0), *map(keras.Variable, (0.5, 1.0))
    _keras.use_as_learning_rate(optimizer, rate)
    assert _keras.given_learning_rate(optimizer) is rate and optimizer.learning_rate is rate
    _keras.track_optimizer_variable(optimizer, other)
    assert optimizer.variables[-1] is other


@only_on("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_tells_whether_it_traces_for_xla(jit_compile):
    import tensorflow as tf

    from kerasx._keras._tf_xla import is_compiling

    assert bool(tf.function(is_compiling, jit_compile=jit_compile)()) is jit_compile
