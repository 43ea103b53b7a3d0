from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

Step = Callable[[Any], dict[str, Any]]


def native_step(model: keras.Model, step: Step, training: bool) -> Step:
    return step


def rehearse(model: keras.Model, step: Step, batch: Any) -> None:
    with keras.StatelessScope():
        if model.run_eagerly:
            step(batch)
        else:
            tf.function(step, autograph=False).get_concrete_function(batch)


def differentiate(
    objective: Callable[[], tuple[Any, Any]], variables: Sequence[keras.Variable]
) -> tuple[list[Any], Any]:
    values = [variable.value for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        # By name, as a variable that was made frozen is never watched by default.
        tape.watch(values)
        loss, aux = objective()
    return tape.gradient(loss, values), aux


def apply(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    if replicas() > 1:
        # The optimizer sums over the replicas itself, after it has clipped on each.
        gradients = [None if each is None else each / replicas() for each in gradients]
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
