"""Adam for large embeddings."""

from typing import Any

import keras
from keras import ops

from kerasx.addons.optimizers import _fused
from kerasx.addons.optimizers._rated import RatedOptimizer
from kerasx.losses._triplet import serializable

if _fused.IS_TENSORFLOW:
    import tensorflow as tf

    from kerasx._keras._tf_xla import is_compiling

_Adam: Any = _fused.Adam if _fused.IS_TENSORFLOW else keras.optimizers.Adam


@serializable
class LazyAdam(RatedOptimizer, _Adam):
    """Adam that leaves the rows of an embedding alone, moments and all, unless the batch has them.

    Only TensorFlow has sparse gradients, so only there does that save time. Elsewhere, a row of a
    variable named `embeddings` is in the batch if its gradient isn't zero.

    Examples:
        >>> table = keras.Variable([[1.0], [1.0]], name="embeddings")
        >>> optimizer = tfa.optimizers.LazyAdam(0.25)
        >>> for gradient in ([[1.0], [0.0]], [[0.0], [1.0]]):
        ...     optimizer.apply([keras.ops.convert_to_tensor(gradient)], [table])
        >>> round(float(table.numpy()[0, 0]), 3)
        0.75
    """

    _takes_sparse = True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        **kwargs: Any,
    ) -> None:
        if (weight_decay := kwargs.get("weight_decay")) is not None:
            raise ValueError(f"LazyAdam has no `weight_decay`. Received: {weight_decay=}")
        kwargs.update(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, amsgrad=amsgrad, name=name)
        super().__init__(learning_rate, **kwargs)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._index(variable)
        held = variable, self._momentums[index], self._velocities[index]
        if _fused.IS_TENSORFLOW and isinstance(gradient, tf.IndexedSlices):
            return self._update_rows(gradient, held, learning_rate)
        if self._own(variable).name != "embeddings":
            return super().update_step(gradient, variable, learning_rate)
        is_used = ops.any(gradient != 0, tuple(range(1, len(variable.shape))), keepdims=True)
        self._update_where(is_used, gradient, held, learning_rate)

    def _update_rows(self, gradient: Any, held: tuple[Any, ...], rate: Any) -> None:
        if is_compiling():  # XLA needs shapes that don't depend on the batch.
            shape = (held[0].shape[0], *(1,) * (len(held[0].shape) - 1))
            uses = tf.math.unsorted_segment_sum(
                tf.ones_like(gradient.indices), gradient.indices, shape[0]
            )
            is_used = tf.reshape(uses > 0, shape)
            return self._update_where(is_used, tf.convert_to_tensor(gradient), held, rate)
        rows, places = tf.unique(gradient.indices)
        sums = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
        natives = [held[0], held[1].value, held[2].value]
        moved = self._moved(sums, [each.sparse_read(rows) for each in natives], rate)
        for each, values in zip(natives, moved, strict=True):
            each.scatter_update(tf.IndexedSlices(values, rows))

    def _update_where(self, is_used: Any, gradient: Any, held: tuple[Any, ...], rate: Any) -> None:
        values = list(map(ops.convert_to_tensor, held))
        for each, new, old in zip(held, self._moved(gradient, values, rate), values, strict=True):
            self.assign(each, ops.where(is_used, new, old))

    def _moved(self, gradient: Any, values: list[Any], rate: Any) -> list[Any]:
        """As in addons, `amsgrad` doesn't apply to embeddings."""
        weights, mean, square = values
        numbers = (gradient, rate, self.iterations + 1, self.beta_1, self.beta_2)
        gradient, rate, step, beta_1, beta_2 = (ops.cast(n, weights.dtype) for n in numbers)
        mean = mean * beta_1 + gradient * (1 - beta_1)
        square = square * beta_2 + gradient * gradient * (1 - beta_2)
        rate = rate * ops.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        return [weights - rate * mean / (ops.sqrt(square) + self.epsilon), mean, square]
