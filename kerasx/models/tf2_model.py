"""`keras.Model` for steps that were written for TensorFlow 2."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from kerasx import _keras
from kerasx._messages import check_choice, warn
from kerasx._model import _building, _extending, _optimizers, _places
from kerasx._storage import _codec
from kerasx.models import _compiling

_IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
if _IS_TENSORFLOW:
    import tensorflow as tf

    from kerasx.models._tf2 import objectives, optimizers, steps, variables


@dataclasses.dataclass
class _State:
    """What the model holds, in an object that Keras neither tracks nor saves."""

    loss: Any = None
    metrics: Any = None
    added_metrics: dict[str, keras.Metric] = dataclasses.field(default_factory=dict)
    callbacks: list[Any] = dataclasses.field(default_factory=list)
    last_batch: Callable[[], Any] | None = None
    # For each step: the spec of its batches, and what was trainable when it was last traced.
    batches: dict[str, Any] = dataclasses.field(default_factory=dict)
    traced_with: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # For each optimizer, the ids of the variables that it was given since that trace began.
    updated: dict[Any, set[int]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )


@keras.saving.register_keras_serializable("kerasx")
class TF2Model(_keras.BuildsItself, keras.Model):
    """Takes the place of `tf.keras.Model` under a `train_step` that has a `tf.GradientTape`.

    `compile`, `compiled_loss`, `compiled_metrics` and `metrics` are as in TensorFlow 2.15, and so
    are the compiled optimizer and those in attributes: they have `get_scaled_loss`,
    `get_unscaled_gradients`, `minimize` and `lr`, and `apply_gradients` takes unscaled gradients.
    It needs the TensorFlow backend.

    Examples:
        >>> def train_step(self, data):
        ...     x, y = data
        ...     with tf.GradientTape() as tape:
        ...         loss = self.compiled_loss(y, self(x, training=True))
        ...     self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        ...     return {each.name: each.result() for each in self.metrics}
        >>> Classifier = type("Classifier", (kerasx.models.TF2Model,), {"train_step": train_step})
    """

    optimizer: Any
    train_function: Any
    test_function: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not _IS_TENSORFLOW:
            raise RuntimeError(
                "`TF2Model` runs TensorFlow's own code, so it needs KERAS_BACKEND=tensorflow. "
                "`kerasx.models.StepModel` runs a step on any backend. "
                f"Received: the backend {keras.backend.backend()}"
            )
        if _keras.are_inputs_and_outputs(args, kwargs):
            # Keras would change the bases of this class, and so of all its subclasses.
            _extending.extend(self, after=(_keras.FunctionalModel,))
        super().__init__(*args, **kwargs)
        self._kerasx = _State()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if _IS_TENSORFLOW:
            variables.adopt_attribute(self, self, name)
        if isinstance(value, keras.Optimizer):
            optimizers.adopt(value, self.__build_optimizer)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        metrics: Any = None,
        loss_weights: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool | None = None,
        steps_per_execution: int | None = None,
        jit_compile: bool | None = None,
        auto_scale_loss: bool = True,
    ) -> None:
        """As in TensorFlow 2, `metrics` comes before `loss_weights`, and XLA must be asked for."""
        with _optimizers.strategy_scope(self):
            super().compile(
                optimizer,
                loss,
                loss_weights,
                metrics,
                weighted_metrics,
                bool(run_eagerly),
                steps_per_execution or 1,
                jit_compile or False,
                auto_scale_loss,
            )
        _keras.forget_compiled_objectives(self)
        self.loss, names = loss, getattr(self, "output_names", None)
        self._kerasx = _State(
            objectives.CompiledLoss(loss, loss_weights, names, _keras.loss_tracker(self)),
            objectives.CompiledMetrics(metrics, weighted_metrics, names),
        )

    @property
    def compiled_loss(self) -> Any:
        """Is called with `y_true`, `y_pred`, `sample_weight` and `regularization_losses`."""
        return self._kerasx.loss

    @property
    def compiled_metrics(self) -> Any:
        """Has `update_state(y_true, y_pred, sample_weight)`."""
        return self._kerasx.metrics

    @property
    def metrics(self) -> list[keras.Metric]:
        """Those of the compiled loss and metrics, once they are used, and those in attributes."""
        compiled = filter(None, (self.compiled_loss, self.compiled_metrics))
        found = [metric for each in compiled for metric in each.metrics]
        found += [*_keras.metrics_in_attributes(self), *self._kerasx.added_metrics.values()]
        return list({id(each): each for each in found}.values())

    def add_metric(self, value: Any, name: str, aggregation: str = "mean") -> None:
        """Logs the mean of a value, from within `call` or a step."""
        check_choice("aggregation", aggregation, ("mean",))
        if name not in self._kerasx.added_metrics:
            with tf.init_scope():
                self._kerasx.added_metrics[name] = keras.metrics.Mean(name)
        self._kerasx.added_metrics[name].update_state(value)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        self._kerasx.callbacks = keras.tree.flatten(given.get("callbacks"))
        return super().fit(*args, **kwargs)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> Any:
        return self.compiled_loss(y, y_pred, sample_weight, regularization_losses=self.losses)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self.compiled_metrics.update_state(y, y_pred, sample_weight)
        return self.get_metrics_result()

    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred, sample_weight)
        if loss is None:
            raise ValueError("There is no loss: give `compile` a `loss`, and `fit` its labels.")
        self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def test_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self(x, training=False)
        self.compute_loss(x, y, y_pred, sample_weight)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self.__prepare("train_step")
            with _keras.replacing_step(self, "train_step", self.__runnable("train_step")):
                super().make_train_function(force=True)
        while self._kerasx.callbacks:  # The trace has made the metrics.
            objectives.settle_mode(self._kerasx.callbacks.pop(), self.metrics)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self.__prepare("test_step")
            with _keras.replacing_step(self, "test_step", self.__runnable("test_step")):
                super().make_test_function(force=True)

    def get_build_config(self) -> dict[str, Any]:
        # A step may never call the model itself, and then only the layers' shapes can build it.
        parts = _codec.encode(_building.build_configs(self, include_root=False), "build config")
        return {**(super().get_build_config() or {}), "parts": parts}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if own := {name: value for name, value in config.items() if name != "parts"}:
            super().build_from_config(own)
        _building.build_parts(self, _codec.decode(config.get("parts", {})))
        variables.adopt(self)

    def get_compile_config(self) -> dict[str, Any]:
        layers = _places.layer_places(self)
        place_of = {id(each): place for place, each in _places.variable_places(layers).items()}
        optimized = [
            [place, [place_of.get(id(each)) for each in _keras.optimized_variables(optimizer)]]
            for place, optimizer in _places.optimizer_places(layers).items()
            if optimizer.built
        ]
        config = super().get_compile_config()
        return config and {**config, "optimized": optimized}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        optimized = arguments.pop("optimized", ())
        _compiling.compile_again(self, arguments)
        layers = _places.layer_places(self)
        weights, held = _places.variable_places(layers), _places.optimizer_places(layers)
        for place, targets in optimized:
            if place in held and weights.keys() >= set(targets):
                _optimizers.build(self, held[place], [weights[each] for each in targets])

    # The private names are mangled, as users' subclasses share the namespace.

    def _see_data(self, first_batch: Callable[[], Any]) -> None:
        self._kerasx.last_batch = None if self.run_eagerly else first_batch
        if self.train_function is not None and not self.__is_traced("train_step"):
            self.train_function = None  # A part was frozen since.

    def __runnable(self, name: str) -> Any:
        return steps.as_in_tensorflow_2(self, getattr(self, name))

    def __is_traced(self, name: str) -> bool:
        trainable = list(map(id, self.trainable_variables))
        return self._kerasx.traced_with.get(name, trainable) == trainable

    def __prepare(self, name: str) -> None:
        """Traces the step once, so that a restart finds all its variables made."""
        state = self._kerasx
        variables.adopt(self)
        for optimizer in _places.optimizer_places({"": self}).values():
            optimizers.adopt(optimizer, self.__build_optimizer)
        if name not in state.batches and state.last_batch:
            state.batches[name] = state.last_batch()
        state.last_batch = None
        if name not in state.batches or (name in state.traced_with and self.__is_traced(name)):
            return
        state.updated.clear()
        steps.trace(self, getattr(self, name), state.batches[name])
        if variables.adopt(self):  # A layer has made them in its `build`.
            steps.trace(self, getattr(self, name), state.batches[name])
        if not self.built and type(self).build is TF2Model.build:
            _keras.mark_built(self)  # The step calls only its parts, and Keras wouldn't save it.
        for optimizer, updated in state.updated.items():
            # As in any model, a frozen variable loses its moments.
            known = _keras.optimized_variables(optimizer)
            _optimizers.build(
                self, optimizer, [n for n in known if n.trainable or id(n) in updated]
            )
        state.traced_with[name] = list(map(id, self.trainable_variables))

    def __build_optimizer(self, optimizer: keras.Optimizer, given: list[Any]) -> None:
        """Keras 3 refuses the variables that an optimizer didn't get in its first call."""
        if not given and all(each.trainable for each in _places.layer_places(self).values()):
            warn(
                f"The step gives {optimizer.name} no variables. If it picks them by name, use "
                "`variable.path`: in Keras 3, `name` is only its last part, such as `kernel`."
            )
        self._kerasx.updated[optimizer].update(map(id, given))
        known = _keras.optimized_variables(optimizer) if optimizer.built else []
        wanted = list({id(each): each for each in (*known, *given)}.values())
        if len(wanted) > len(known):
            steps.build_optimizer(self, optimizer, wanted)
