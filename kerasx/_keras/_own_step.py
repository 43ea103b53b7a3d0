"""What a model with its own step takes over from Keras's trainer."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.models.model import functional_init_arguments
from keras.src.trainers.compile_utils import CompileLoss, MetricsList, get_metric

from kerasx._keras._checks import assign, checked, require
from kerasx._keras._epoch_loop import map_parts
from kerasx._keras._versions import JAX_STACKS_BATCHES

FunctionalModel: type = Functional
are_inputs_and_outputs: Callable[[Any, Any], bool] = functional_init_arguments
# These turn what `compile` takes for one output into a `Loss`, and into a `Metric` for some data.
loss_from: Callable[[Any], keras.Loss] = CompileLoss
metric_from: Callable[[Any, Any, Any], keras.Metric] = get_metric


class BuildsItself:
    """A mixin that takes over the build with which `fit` and `evaluate` start."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        require(keras.Model, "_symbolic_build")

    def _see_data(self, first_batch: Callable[[], Any]) -> None:
        """Shows the subclass the data, so that it can build itself.

        `first_batch` gives tensors; on TensorFlow, unless it runs eagerly, their specs.
        """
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
            return getattr(part, "_value_specs", [part])[0]  # One replica's spec stands for all.

        parts = next(iter(dataset)) if model.run_eagerly else dataset.element_spec
        return tf.nest.map_structure(plain, parts)
    # The data is read as Keras's own build reads it, since that may draw random numbers.
    if batch is None and backend == "jax" and JAX_STACKS_BATCHES:
        batch = next(iter(epoch_iterator.data_adapter.get_jax_iterator()), None)
    elif batch is None:
        batch = next((next(iter(batches), None) for *_, batches in epoch_iterator), None)
    if batch is None:
        raise ValueError("The data has no batches.")
    return map_parts(keras.ops.convert_to_tensor, batch)


@checked
def mark_built(model: keras.Model) -> None:
    model.built = True
    model._post_build()


@checked
def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


@checked
def compiled_loss(model: keras.Model) -> keras.Loss | None:
    return model._compile_loss


@checked
def compiled_metrics(model: keras.Model) -> keras.Metric | None:
    return model._compile_metrics


def forget_compiled_objectives(model: keras.Model) -> None:
    """Drops the compiled loss and metrics.

    A second `compile` would keep the loss and metrics of the first unless it replaced them.
    """
    model.loss = None
    for name in ("_compile_loss", "_compile_metrics"):
        assign(model, name, None)


@checked
def metrics_of_submodels(model: keras.Model) -> list[keras.Metric]:
    """Returns the metrics that nested models hold in attributes, which Keras leaves out."""
    parts = model._flatten_layers(include_self=False)
    return [metric for part in parts if isinstance(part, keras.Model) for metric in part._metrics]


@checked
def metrics_in_attributes(model: keras.Model) -> list[keras.Metric]:
    return [metric for layer in model._flatten_layers() for metric in layer._metrics]


@checked
def track_layer_variable(layer: keras.Layer, variable: keras.Variable) -> None:
    """Unlike an assignment to an attribute, this works on a layer that is built."""
    was_locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    layer._tracker.locked = was_locked


def is_bookkeeping(attribute: str) -> bool:
    """Whether TensorFlow lists there once more what a layer's other attributes hold."""
    return attribute.startswith(("_self_", "_tracked"))


def is_higher_better(metric: keras.Metric) -> bool | None:
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


def mark_lower_is_better(metric: keras.Metric) -> None:
    metric._direction = "down"


def mark_higher_is_better(metric: keras.Metric) -> None:
    metric._direction = "up"


class LowerIsBetter(MetricsList):
    """Tells `mode="auto"` that lower is better. Keras looks for that only in a `MetricsList`."""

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
