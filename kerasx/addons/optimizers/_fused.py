"""Keras's Adam and SGD, with the kernels that Keras 2 used on TensorFlow.

Such a kernel goes through a variable once, where Keras 3 goes through it for each operation.
"""

from typing import Any

import keras
from keras import ops

IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
if IS_TENSORFLOW:
    import tensorflow as tf


def fastest(optimizer: Any) -> Any:
    """On PyTorch, Keras substitutes subclasses that update all the variables in a few calls."""
    return type(optimizer.__new__(optimizer))


def descend(variable: Any, rate: Any, direction: Any) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=_handle(variable), alpha=rate, delta=direction)


class _FusedAdam(keras.optimizers.Adam):
    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self.amsgrad:
            return super().update_step(gradient, variable, learning_rate)
        numbers = (learning_rate, self.beta_1, self.beta_2, self.epsilon, self.iterations + 1)
        rate, beta_1, beta_2, epsilon, step = (ops.cast(n, variable.dtype) for n in numbers)
        tf.raw_ops.ResourceApplyAdam(
            var=_handle(variable),
            m=_handle(self._momentums[self._index(variable)]),
            v=_handle(self._velocities[self._index(variable)]),
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=ops.cast(gradient, variable.dtype),
        )


class _FusedSGD(keras.optimizers.SGD):
    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        rate, gradient = (ops.cast(each, variable.dtype) for each in (learning_rate, gradient))
        if not self.momentum:
            return descend(variable, rate, gradient)
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=_handle(variable),
            accum=_handle(self.momentums[self._index(variable)]),
            lr=rate,
            grad=gradient,
            momentum=ops.cast(self.momentum, variable.dtype),
            use_nesterov=self.nesterov,
        )


def _handle(variable: Any) -> Any:
    return (variable.value if isinstance(variable, keras.Variable) else variable).handle


Adam: Any = _FusedAdam if IS_TENSORFLOW else fastest(keras.optimizers.Adam)
SGD: Any = _FusedSGD if IS_TENSORFLOW else fastest(keras.optimizers.SGD)
