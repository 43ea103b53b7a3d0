"""Every private name of Keras that kerasx relies on.

`tests/test_keras_compat.py` holds Keras to each of them.
"""

import contextlib
import copy
import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras
from keras.src import backend
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope
from keras.src.callbacks.monitor_callback import MonitorCallback
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers.compile_utils import MetricsList
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList
from keras.src.utils import file_utils, io_utils, naming, python_utils

print_message: Callable[[str], None] = io_utils.print_msg

split_for_validation: Callable[[Any, float], Any] = array_slicing.train_validation_split
snake_case: Callable[[str], str] = naming.to_snake_case
get_mask: Callable[[Any], Any] = masking.get_keras_mask
set_mask: Callable[[Any, Any], None] = masking.set_keras_mask
match_ranks: Callable[[Any, Any], tuple[Any, Any]] = loss_module.squeeze_or_expand_to_same_rank
# On TensorFlow, a `Loss` divides its mean by the number of replicas.
divided: Callable[[Any], Any] = loss_module.scale_loss_for_distribution
undivided: Callable[[Any], Any] = loss_module.unscale_loss_for_distribution
is_inferring_shapes: Callable[[], bool] = symbolic_scope.in_symbolic_scope
current_scope: Callable[[], keras.StatelessScope] = stateless_scope.get_stateless_scope

ALL_SLOTS = "_variables"  # The list in which an optimizer has all its variables.
SWAP_EMA_STATE = "_ema_weights_in_model"


def shadow(owner: object, name: str, value: object) -> Callable[[], None]:
    """Replaces an attribute of one instance, unseen by Keras's tracking. Returns the undo."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value

    def undo() -> None:
        if attributes.get(name) is value:
            del attributes[name]
            attributes.update(previous)

    return undo


# The fit loop


def start_at_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides `initial_epoch`. Call it in `on_train_begin`; it holds until set to None."""
    model._initial_epoch = epoch


def after_batches(model: keras.Model, hook: Callable[[], None]) -> Callable[[], None]:
    """Calls `hook` when a loop over batches ends, before its metrics are read. Returns the undo."""
    read_metrics = model._get_metrics_result_or_logs

    def hooked(logs: Any) -> Any:
        hook()
        return read_metrics(logs)

    return shadow(model, "_get_metrics_result_or_logs", hooked)


def sync_state(model: keras.Model) -> None:
    """Hands the variables their values, which JAX's loop keeps to itself within an epoch."""
    if keras.backend.backend() == "jax":
        model.state_sync()


def keep_assignments(model: keras.Model) -> None:
    """If the data ends next, JAX's loop would put its last step's values back in the variables."""
    for name in getattr(model, "_jax_state", None) or ():
        owner = model.optimizer.variables if name == "optimizer_variables" else getattr(model, name)
        model._jax_state[name] = [variable.value for variable in owner]


def is_fully_built(model: keras.Model) -> bool:
    return not any(model._get_unbuilt_components())


def build_for_batch(model: keras.Model, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


@contextlib.contextmanager
def wrapping_steps(model: keras.Model, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """On TensorFlow and JAX, the train and test functions made in here run `wrap(step)`."""
    make = model._make_function
    undo = shadow(model, "_make_function", lambda step, **rest: make(wrap(step), **rest))
    try:
        yield
    finally:
        undo()


def drop_torch_replication(model: keras.Model) -> None:
    """`DistributedDataParallel` averages the gradients of what was trainable when it was made."""
    if replicated := getattr(model, "ddp_model", None):
        replicated._remove_autograd_hooks()
        object.__setattr__(model, "ddp_model", None)


def is_in_model_call() -> bool:
    """Whether a layer is being called, or a step rehearsed."""
    in_layer = global_state.get_global_attribute("current_call_ctx") is not None
    return in_layer or stateless_scope.in_stateless_scope() or is_inferring_shapes()


def is_endless(x: Any, y: Any, sample_weight: Any) -> bool:
    """Whether data is known to have no end. Raises if `evaluate` wouldn't take it."""
    data_adapters.get_data_adapter(x, y, sample_weight)
    return hasattr(x, "cardinality") and int(x.cardinality()) == -1


def jax_batches_in(execution: Any) -> int:
    """Counts the batches in what JAX's iterator yields when `steps_per_execution > 1`."""
    if isinstance(execution, PartialBatchList):
        return len(execution)
    return keras.tree.flatten(execution)[0].shape[0]


def jax_first_batches(execution: Any, count: int) -> Any:
    if isinstance(execution, PartialBatchList):
        return PartialBatchList(execution[:count])
    return keras.tree.map_structure(lambda stack: stack[:count], execution, none_is_leaf=False)


def infer_mode(model: keras.Model, monitor: str) -> str | None:
    """Whether Keras takes "min" or "max" of a logged value for the best, if it knows."""
    callback = MonitorCallback(monitor)
    callback.set_model(model)
    try:
        callback._set_monitor_op()
    except ValueError:
        return None
    return "min" if callback.monitor_op is keras.ops.less else "max"


def global_seed_state(create: bool = False) -> keras.Variable | None:
    """The variable behind `keras.random` calls that are given no seed."""
    if create or global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR):
        return seed_generator.global_seed_generator().state
    return None


def tf_global_generator() -> Any:
    """`tf.random.get_global_generator()`, or None in place of creating it."""
    module = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    return module and module.global_generator


def tf_dataset_inputs(dataset: Any) -> list[Any]:
    """The stages that feed one of a `tf.data` pipeline."""
    return list(dataset._inputs())


# Models with their own step


class BuildsItself:
    """A mixin that takes over the build with which `fit` and `evaluate` start."""

    def _see_data(self, first_batch: Callable[[], Any]) -> None:
        """`first_batch` gives tensors; on TensorFlow, unless it runs eagerly, their specs."""
        raise NotImplementedError

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        self._see_data(lambda: _first_batch(self, iterator, data_batch))

    _maybe_symbolic_build = _symbolic_build


def _first_batch(model: keras.Model, epoch_iterator: Any, batch: Any) -> Any:
    backend = keras.backend.backend()
    if batch is None and backend == "tensorflow":
        import tensorflow as tf

        dataset = epoch_iterator._distributed_dataset

        def plain(part: Any) -> Any:
            if isinstance(part, tf.OptionalSpec | tf.experimental.Optional):
                return None
            return getattr(part, "_value_specs", [part])[0]  # One replica's.

        parts = next(iter(dataset)) if model.run_eagerly else dataset.element_spec
        return tf.nest.map_structure(plain, parts)
    if batch is None and backend == "jax":
        batch = next(iter(epoch_iterator.data_adapter.get_jax_iterator()), None)
    elif batch is None:
        batch = next((batches[0] for _, _, batches in epoch_iterator), None)
    if batch is None:
        raise ValueError("The data has no batches.")
    return keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False)


def mark_built(model: keras.Model) -> None:
    model.built = True
    model._post_build()


def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


def compiled_loss(model: keras.Model) -> keras.Loss | None:
    return model._compile_loss


def compiled_metrics(model: keras.Model) -> keras.Metric | None:
    return model._compile_metrics


def forget_compiled_objectives(model: keras.Model) -> None:
    """A second `compile` would keep the loss and metrics of the first unless it replaced them."""
    model.loss = model._compile_loss = model._compile_metrics = None


def metrics_of_submodels(model: keras.Model) -> list[keras.Metric]:
    """Those that a nested model holds in attributes, which Keras leaves out."""
    parts = model._flatten_layers(include_self=False)
    return [metric for part in parts if isinstance(part, keras.Model) for metric in part._metrics]


def mark_lower_is_better(metric: keras.Metric) -> None:
    metric._direction = "down"


class LowerIsBetter(MetricsList):
    """Tells `mode="auto"` about some metrics. It looks for them only inside such a list."""

    def __init__(self, metrics: list[keras.Metric]) -> None:
        super().__init__(metrics, name="directions")
        for metric in metrics:
            mark_lower_is_better(metric)

    @property
    def variables(self) -> list[keras.Variable]:
        return []

    def reset_state(self) -> None: ...

    def result(self) -> dict[str, Any]:
        return {}


def scope_values(scope: keras.StatelessScope) -> dict[int, Any]:
    """The scope's own dict of values, by the `id` of their variables."""
    return scope.state_mapping


@contextlib.contextmanager
def collecting_losses(model: keras.Model) -> Iterator[list[Any]]:
    """Yields a list of all `add_loss` terms. Keras's own has only a layer's last outermost call."""
    added: list[Any] = []

    def add_loss(loss: Any) -> None:
        added.extend(keras.tree.flatten(loss))

    undo = [shadow(layer, "add_loss", add_loss) for layer in model._flatten_layers()]
    try:
        yield added
    finally:
        for each in undo:
            each()


# The length of a PyDataset


# The loop's length for a pass whose own isn't known. The epoch ends when the judge says so.
UNBOUNDED = 2**31 - 1


class EpochJudge(Protocol):
    """Answers the two questions that Keras's epoch loop asks of a dataset's length."""

    length: int | None

    def take_one_pass(self) -> bool:
        """Asked as an epoch starts, unless `steps_per_epoch` is given. Is the length enough?"""

    def is_over(self, batches_taken: int) -> bool:
        """Asked before each execution, and once more after the last."""


def judged_length(length: int | None, new_judge: Callable[[], EpochJudge], shards: int = 1) -> int:
    """A `PyDataset.num_batches` through which the dataset follows Keras's epoch loop.

    Only a `PyDataset` gets `class_weight`, but it is told neither `steps_per_epoch` nor how many of
    its prefetched batches were trained, and it can't end an epoch. All of that passes through the
    loop's comparisons with the length, so those are put to a judge, one for each loop.
    """
    # To look at a batch, JAX's trainer lists all the indices. So only the loop is told `UNBOUNDED`.
    return _UnshardedLength(length or 2 * shards, new_judge)


class _UnshardedLength(int):
    """Lasts through Keras's `(length - shard + shards - 1) // shards`, and no other sum."""

    _new_judge: Callable[[], EpochJudge]
    _operators: str

    def __new__(cls, value: int, new_judge: Callable[[], EpochJudge], operators: str = "") -> Any:
        if not isinstance(value, int) or not "-+-".startswith(operators):
            return value
        length = super().__new__(cls, value)
        length._new_judge, length._operators = new_judge, operators
        return length

    def __sub__(self, other: int) -> int:
        return _UnshardedLength(int(self) - other, self._new_judge, self._operators + "-")

    def __add__(self, other: int) -> int:
        return _UnshardedLength(int(self) + other, self._new_judge, self._operators + "+")

    def __floordiv__(self, other: int) -> int:
        share = int(self) // other
        if self._operators != "-+-":
            return share
        judge = self._new_judge()
        return _JudgedLength(UNBOUNDED if judge.length is None else share, judge)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class _JudgedLength(int):
    judge: EpochJudge

    def __new__(cls, value: int, judge: EpochJudge) -> "_JudgedLength":
        length = super().__new__(cls, value)
        length.judge = judge
        return length

    def __gt__(self, other: int) -> bool:
        # Keras asks `length > 0`. On a no, it reads until the iterator ends.
        return int(self) > other and (other != 0 or self.judge.take_one_pass())

    def __le__(self, other: int) -> bool:
        # Keras asks `steps_seen >= length`, and Python puts that to the subclass.
        return self.judge.is_over(other) if type(other) is int else int(self) <= other

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def judge_of(steps: object) -> EpochJudge | None:
    """The judge behind a callback's `params["steps"]`, if it has one."""
    return steps.judge if isinstance(steps, _JudgedLength) else None


@contextlib.contextmanager
def planned_short_epoch() -> Iterator[None]:
    """Silences the warning that comes with an epoch of fewer than `steps_per_epoch` batches."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        yield


# TensorBoard


class RedirectedTensorBoard(keras.callbacks.TensorBoard):
    """Keras's arguments, profiler and views of the weights, without its writers and its hooks."""

    _train_writer = io.BytesIO()  # It is only flushed.
    _batch_trace_context: Any

    set_model = keras.callbacks.Callback.set_model
    on_predict_end = keras.callbacks.Callback.on_predict_end

    def write_weight(self, kind: str, tag: str, value: Any, epoch: int) -> None:
        raise NotImplementedError

    def _write_histogram(self, writer: Any, name: str, value: Any, step: int) -> None:
        self.write_weight("histogram", name, value, step)

    def _write_image(self, writer: Any, name: str, value: Any, step: int) -> None:
        self.write_weight("image", name, value[:3], step)

    def begin_weight_logs(self) -> None:
        self._log_write_dir = self.log_dir
        if self.embeddings_freq:
            if not file_utils.exists(folder := f"{self.log_dir}/train"):
                file_utils.makedirs(folder)
            metadata = copy.copy(self.embeddings_metadata)  # Keras empties it.
            self._configure_embeddings()
            self.embeddings_metadata: Any = metadata

    def log_weights(self, epoch: int) -> None:
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            self._log_weights(epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            self._log_embeddings(epoch)

    def begin_profile(self, first: int, last: int) -> None:
        """Before an execution of the batches `first` to `last`."""
        if self._should_trace and first <= self._stop_batch and last >= self._start_batch:
            self._start_profiler(f"{self.log_dir}/train")
            if self._profiler_started:
                self._batch_trace_context = backend.tensorboard.start_batch_trace(first)

    def end_profile(self, batches_done: float = math.inf) -> None:
        if self._batch_trace_context is not None:
            backend.tensorboard.stop_batch_trace(self._batch_trace_context)
            self._batch_trace_context = None
        if batches_done >= self._stop_batch:
            self._stop_profiler()


# Layers


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    seeds = [generator.state for generator in layer._seed_generators]
    tracked = [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]
    # Keras doesn't track what a stateful RNN carries from batch to batch.
    carried = keras.tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) else []
    known = set(map(id, tracked))
    return tracked + [v for v in carried if isinstance(v, keras.Variable) and id(v) not in known]


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those that were made to be trained, whether they are frozen now or not."""
    return list(layer._trainable_variables)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Sequential):
        # It also tracks a functional copy of itself.
        return [child for child in layer._layers if child is not layer._functional]
    return list(layer._layers)


def is_graph(layer: keras.Layer) -> bool:
    """Whether the layers are wired by position, rather than held in attributes."""
    return isinstance(layer, keras.Sequential | keras.Function)


def has_own_build(layer: keras.Layer) -> bool:
    return not python_utils.is_default(layer.build)


def name_scope(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    return layer._open_name_scope()


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Sets a layer's flag, and not its variables' or its children's."""
    layer._trainable = trainable


# Optimizers


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def own_optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._variables)


def settable_learning_rate(optimizer: keras.Optimizer) -> keras.Variable | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", ()))


def unbuild_optimizer(optimizer: keras.Optimizer) -> None:
    """Drops all that `build` made, so that it can be built for other variables."""
    for inner in inner_optimizers(optimizer):
        unbuild_optimizer(inner)
    for variable in own_optimizer_variables(optimizer):
        if variable is not optimizer._iterations and variable is not optimizer._learning_rate:
            optimizer._untrack_variable(variable)
    optimizer._trainable_variables_indices = {}
    vars(optimizer)["_trainable_variables"] = []
    optimizer.built = False
