from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

Step = Callable[[Any], dict[str, Any]]


def native_step(model: keras.Model, step: Step, training: bool) -> Step:
    return step


def rehearse(model: keras.Model, step: Step, batch: Any) -> None:
    with keras.StatelessScope():
        if (
            not any(isinstance(each, tf.TypeSpec) for each in tf.nest.flatten(batch))
            and model.run_eagerly
        ):
            step(batch)
        else:
            tf.function(step, autograph=False).get_concrete_function(batch)


def differentiate(
    objective: Callable[[], tuple[Any, Any]], variables: Sequence[keras.Variable]
) -> tuple[list[Any], Any]:
    values = [variable.value for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        # The tape is told the variables, as it never watches one that was made frozen.
        tape.watch(values)
        loss, aux = objective()
    return tape.gradient(loss, values), aux


def linearize(
    objectives: Callable[[], tuple[list[Any], Any]], variables: Sequence[keras.Variable]
) -> tuple[Callable[[range], list[Any]], int, Any]:
    values = [variable.value for variable in variables]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(values)
        losses, aux = objectives()

    def stacks_of(numbers: range) -> list[Any]:
        by_loss = [tape.gradient(losses[number], values) for number in numbers]
        return [_stacked(gradients) for gradients in zip(*by_loss, strict=True)]

    return stacks_of, len(losses), aux


def _stacked(gradients: Sequence[Any]) -> Any:
    given = [None if each is None else tf.reshape(dense(each), [-1]) for each in gradients]
    if (some := next((each for each in given if each is not None), None)) is None:
        return None
    return tf.stack([tf.zeros_like(some) if each is None else each for each in given])


def pull_back(
    model: keras.Model, function: Callable[[list[Any]], tuple[Any, Any]], inputs: list[Any]
) -> tuple[Callable[[Any], list[Any]], Any]:
    # The inputs are copied, so that one that `function` also closes over is a constant there.
    inputs = [tf.identity(each) for each in inputs]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        total, aux = function(inputs)

    def gradients_times(factor: Any) -> list[Any]:
        found = tape.gradient(total, inputs, tf.cast(factor, total.dtype), "zero")
        return list(map(dense, found))

    return gradients_times, aux


def can_branch() -> bool:
    return replicas() == 1


def apply(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    if replicas() > 1:
        # The optimizer sums over the replicas itself, after it has clipped on each.
        gradients = [
            each if each is None or variable.overwrite_with_gradient else each / replicas()
            for each, variable in zip(gradients, variables, strict=True)
        ]
    optimizer.apply(list(gradients), list(variables))


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def replica() -> Any:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context else 0


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    present = [each for each in gradients if each is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return [None if each is None else next(sums) for each in gradients]


def dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient)
