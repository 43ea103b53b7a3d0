"""Runs a step as TensorFlow 2.15 did."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasx._model import _optimizers

Step = Callable[[Any], Any]


def as_in_tensorflow_2(model: keras.Model, step: Step) -> Step:
    """TensorFlow 2 took the sum of the replicas' logs, where Keras 3 takes their mean."""

    @tf.autograph.experimental.do_not_convert
    def run(data: Any) -> Any:
        while type(data) is tuple and data[-1] is None:  # `train_on_batch` pads it.
            data = data[0] if len(data) == 2 else data[:-1]
        if model.distribute_strategy.num_replicas_in_sync == 1:
            return step(data)
        for metric in model.metrics:
            _give_whole_results(metric)
        return tf.distribute.get_replica_context().merge_call(_summed, (step(data),))

    return run


def trace(model: keras.Model, step: Step, batch: Any) -> None:
    """Makes the variables that the step would make, and trains nothing."""

    def run(data: Any) -> None:
        model.distribute_strategy.run(as_in_tensorflow_2(model, step), (data,))

    try:
        with _optimizers.strategy_scope(model):
            tf.function(run, autograph=False).get_concrete_function(batch)
    except ValueError as error:
        if "not tf.Tensor or tf.Variable" in str(error):
            error.add_note("In Keras 3, write `tape.watch([each.value for each in variables])`.")
        raise


def build_optimizer(model: keras.Model, optimizer: keras.Optimizer, variables: list[Any]) -> None:
    """Builds it from within a step, once for all the replicas."""

    def build(_: Any = None) -> None:
        with tf.init_scope():
            _optimizers.build(model, optimizer, variables)

    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        return tf.distribute.get_replica_context().merge_call(build)
    build()


def _give_whole_results(metric: keras.Metric) -> None:
    """Within a step, Keras 3 gives each replica the result of its own rows."""
    own = metric.result

    @tf.autograph.experimental.do_not_convert
    def result() -> Any:
        context = tf.distribute.get_replica_context()
        return context.merge_call(lambda _: own()) if context else own()

    vars(metric).setdefault("result", result)


def _summed(strategy: Any, logs: Any) -> Any:
    """A metric's result is one value for all the replicas, and stays as it is."""

    def total(value: Any) -> Any:
        is_by_replica = isinstance(value, tf.distribute.DistributedValues)
        return tf.reduce_sum(strategy.experimental_local_results(value)) if is_by_replica else value

    return tf.nest.map_structure(total, logs)
