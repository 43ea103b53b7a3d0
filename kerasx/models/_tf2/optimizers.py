"""The methods that an optimizer had in TensorFlow 2.15, on one of Keras 3."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from kerasx import _keras
from kerasx._model import _extending
from kerasx._model._named_optimizers import leaves

Pairs = Iterable[tuple[Any, Any]]
unconverted = tf.autograph.experimental.do_not_convert
# A step that never scales never overflows, so its scale would grow until float32 does.
_LARGEST_SCALE = 2.0**40


def adopt(optimizer: keras.Optimizer, build_for: Callable[[Any, list[Any]], None]) -> None:
    """Gives it those methods. It calls `build_for(optimizer, variables)` before each update."""
    is_scaled = isinstance(optimizer, LossScaleOptimizer)
    _extending.extend(optimizer, before=(_WithLossScale if is_scaled else _AsInTensorFlow2,))
    vars(optimizer)["_kerasx_build_for"] = build_for
    for inner in _keras.inner_optimizers(optimizer):
        adopt(inner, build_for)


class _AsInTensorFlow2(keras.Optimizer):
    learning_rate: Any

    @property
    def lr(self) -> Any:
        return self.learning_rate

    @lr.setter
    def lr(self, value: Any) -> None:
        self.learning_rate = value

    @property
    def loss_scale(self) -> Any:
        return tf.constant(self.loss_scale_factor or 1, "float32")

    @unconverted
    def scale_loss(self, loss: Any) -> Any:
        if self._has_scale and not isinstance(loss, float):
            raise TypeError(
                "This optimizer belongs to a `TF2Model`, so `apply_gradients` takes unscaled "
                "gradients. Use `get_scaled_loss` and `get_unscaled_gradients`, not `scale_loss`."
            )
        return super().scale_loss(loss)

    @unconverted
    def get_scaled_loss(self, loss: Any) -> Any:
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        return _times(loss, self.loss_scale) if self._has_scale else loss

    @unconverted
    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        factor = 1 / self.loss_scale
        return [_times(each, factor) for each in grads] if self._has_scale else list(grads)

    @unconverted
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        if tape is None and not callable(loss):
            raise ValueError(f"A tensor as `loss` needs its `tape`. Received: loss={loss!r}")
        if callable(loss):
            with tape or tf.GradientTape() as tape:
                tape.watch([] if callable(var_list) else list(map(_tensorflow_variable, var_list)))
                loss = loss()
        variables = list(var_list() if callable(var_list) else var_list)
        # To start the backward pass from the scale is the same as to scale the loss.
        start = None
        if self._has_scale:
            start = tf.nest.map_structure(lambda n: self.get_scaled_loss(tf.ones_like(n)), loss)
        gradients = tape.gradient(loss, list(map(_tensorflow_variable, variables)), start)
        return list(zip(self.get_unscaled_gradients(gradients), variables, strict=True))

    @unconverted
    def minimize(self, loss: Any, var_list: Any, tape: Any = None, **others: Any) -> None:
        self.apply_gradients(self.compute_gradients(loss, var_list, tape), **others)

    @unconverted
    def aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        pairs = list(grads_and_vars)
        present = [gradient for gradient, _ in pairs if gradient is not None]
        sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return [(None if each is None else next(sums), variable) for each, variable in pairs]

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Pairs,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
        **others: Any,
    ) -> Any:
        pairs = list(grads_and_vars)
        vars(self)["_kerasx_build_for"](self, [variable for _, variable in pairs])
        if not pairs:
            return self.iterations
        is_summed = skip_gradients_aggregation or not experimental_aggregate_gradients
        if _replicas() > 1 and (is_summed or _clips(self)):
            # Keras 3 clips on each replica, and then sums. So the first one gets the whole sum.
            is_first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
            pairs = list(pairs if is_summed else self.aggregate_gradients(pairs))
            pairs = [(_times(each, is_first), variable) for each, variable in pairs]
        if self._has_scale:
            pairs = [(_times(each, self.loss_scale), variable) for each, variable in pairs]
        return super().apply_gradients(pairs, **others)

    @property
    def _has_scale(self) -> bool:
        return isinstance(self, LossScaleOptimizer) or bool(self.loss_scale_factor)


class _WithLossScale(_AsInTensorFlow2):
    @property
    def loss_scale(self) -> Any:
        return tf.convert_to_tensor(self._scale().value)

    def add_variable(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Keeps one variable for the scale through all builds, as traces may have read it."""
        if kwargs.get("name") != "dynamic_scale":
            return super().add_variable(*args, **kwargs)
        _keras.track_optimizer_variable(self, self._scale())
        return self._scale()

    def _scale(self) -> keras.Variable:
        """Keras 3 makes it in `build`, but a step reads it before that."""
        if "dynamic_scale" not in vars(self):
            with tf.init_scope():
                start = keras.initializers.Constant(self.initial_scale)
                scale = keras.Variable(start, (), "float32", False, name="dynamic_scale")
            self.__dict__["dynamic_scale"] = scale
        return self.dynamic_scale

    @unconverted
    def check_finite(self, grads: Sequence[Any]) -> Any:
        """Keras 3 heeds only the first replica's overflow."""
        is_finite = super().check_finite(grads)
        if _replicas() == 1:
            return is_finite
        overflows = 1 - tf.cast(is_finite, "float32")
        return tf.distribute.get_replica_context().all_reduce("SUM", overflows) == 0

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """In TensorFlow 2, a step that overflowed was counted, and the scale stayed above 1."""
        count = tf.identity(self.iterations)
        super().apply(grads, trainable_variables)
        if isinstance(self.iterations, keras.Variable):  # It is none with accumulation.
            self.iterations.assign(count + 1)
        self.dynamic_scale.assign(tf.clip_by_value(self.loss_scale, 1, _LARGEST_SCALE))


def _times(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _times(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(factor, gradient.dtype)


def _clips(optimizer: keras.Optimizer) -> bool:
    chain = [optimizer, *_keras.inner_optimizers(optimizer), *leaves(optimizer)]
    return any(each.clipnorm or each.clipvalue or each.global_clipnorm for each in chain)


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _tensorflow_variable(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable
