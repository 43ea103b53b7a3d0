"""One call of `model.train_function`, whose arguments differ by backend.

TensorFlow passes `(iterator,)`, JAX `(state, iterator)`, and PyTorch `(batches,)`.
"""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import keras

from kerasx import _keras_compat as compat
from kerasx import _optimizers

Arguments = tuple[Any, ...]
Phase = Literal["train", "test"]
Function = Callable[..., Any]


def countable_function(model: keras.Model) -> Function:
    """The model's train function. TensorFlow's loops in its graph, so a counter goes in there."""
    needs_counter = keras.backend.backend() == "tensorflow" and model.steps_per_execution > 1
    if needs_counter and not hasattr(model.train_function, "batch_counter"):
        import tensorflow as tf

        with _optimizers.strategy_scope(model):
            first_replica = tf.VariableAggregation.ONLY_FIRST_REPLICA
            counter = tf.Variable(0, dtype="int64", trainable=False, aggregation=first_replica)
        model.train_function.batch_counter = counter
        model.train_function = variant(model, "train", lambda step: step)
    return model.train_function


def variant(model: keras.Model, phase: Phase, wrap: Callable[[Function], Function]) -> Function:
    """A new function like the model's own, around `wrap(step)`."""
    compat.sync_state(model)  # JAX's trainer reads the variables' layouts.
    own = getattr(model, f"{phase}_function")
    counter = getattr(own, "batch_counter", None)

    def wrapped(step: Function) -> Function:
        step = wrap(step)

        def counted_step(*arguments: Any) -> Any:
            if counter is not None:
                counter.assign_add(1)
            return step(*arguments)

        return counted_step

    try:
        with compat.wrapping_steps(model, wrapped):
            getattr(model, f"make_{phase}_function")(force=True)
        function = getattr(model, f"{phase}_function")
    finally:
        setattr(model, f"{phase}_function", own)
    if counter is not None:
        function.batch_counter = counter
    return function


def train(
    function: Function,
    arguments: Arguments,
    most: int,
    limit: int,
    call: Function,
) -> tuple[Any, int]:
    """Trains on up to `limit` of an execution's `most` batches. Returns the result and count.

    `call` is `function`, or stands in for it.
    """
    if most == 1:
        return call(*arguments), 1
    match keras.backend.backend():
        case "tensorflow":
            counter = function.batch_counter  # type: ignore[attr-defined]
            before = int(counter.numpy())
            [iterator] = arguments
            result = call(iterator if limit == most else itertools.islice(iterator, limit))
            return result, int(counter.numpy()) - before
        case "jax":
            state, iterator = arguments
            execution = next(iterator)
            if limit < most:
                execution = compat.jax_first_batches(execution, limit)
            return call(state, iter([execution])), compat.jax_batches_in(execution)
        case _:
            batches = arguments[0][:limit]
            return call(batches), len(batches)


def skip(arguments: Arguments, most: int, logs: dict[str, Any]) -> tuple[Any, int]:
    """Consumes an execution's batches without training. Returns a result and their count."""
    match keras.backend.backend():
        case "tensorflow":
            next(arguments[0])
            return logs, 1 + sum(1 for _ in itertools.islice(arguments[0], most - 1))
        case "jax":
            state, iterator = arguments
            execution = next(iterator)
            return (logs, state), compat.jax_batches_in(execution) if most > 1 else 1
        case _:
            return logs, len(arguments[0])


def build_on_tensorflow(model: keras.Model, arguments: Arguments) -> None:
    """Makes the variables that TensorFlow would make in the first step, without taking it."""
    import tensorflow as tf

    if isinstance(model, compat.BuildsItself) or model.distribute_strategy.num_replicas_in_sync > 1:
        return  # Everything is built already.
    batch = tf.nest.map_structure(
        lambda spec: None if isinstance(spec, tf.OptionalSpec) else spec, arguments[0].element_spec
    )
    if model.run_eagerly:
        compat.build_for_batch(model, batch)
    else:
        # A trace whose graph is never run. It also reaches what only a custom step builds.
        function = tf.function(tf.autograph.experimental.do_not_convert(model.train_step))
        function.get_concrete_function(batch)
