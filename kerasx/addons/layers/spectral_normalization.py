"""A kernel whose largest singular value is kept at one."""

from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._model._arrays import widened
from kerasx.addons.layers._replacing import replaced
from kerasx.losses._triplet import serializable

# Only the direction of `u` counts, so this length can mark a kernel that is yet to be divided.
_LONG = 1024.0


@serializable
class SpectralNormalization(keras.layers.SpectralNormalization):
    """Divides a layer's kernel or embeddings by their spectral norm, before each training step.

    A step on JAX can't assign to a trainable variable. So there the kernel stays as it is, and is
    divided in every call, as in the paper. Keras's layer leaves that out at inference.

    Examples:
        >>> layer = tfa.layers.SpectralNormalization(keras.layers.Dense(3), power_iterations=50)
        >>> _ = layer(x, training=True)
        >>> round(float(np.linalg.norm(layer.w.numpy(), 2)), 2)
        1.0

    Reference:
        Miyato et al. 2018, "Spectral Normalization for Generative Adversarial Networks".
    """

    def __init__(self, layer: keras.Layer, power_iterations: int = 1, **kwargs: Any) -> None:
        # Under mixed precision, assigning a kernel that was read in float16 would round it.
        kwargs["dtype"] = getattr(layer, "variable_dtype", None)  # Keras refuses what is no layer.
        super().__init__(layer, power_iterations, **kwargs)
        self.autocast = False

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.input_spec = None  # Keras's would fix the length of an embedding's inputs.

    @property
    def w(self) -> keras.Variable:
        return self.kernel

    @property
    def u(self) -> keras.Variable:
        return self.vector_u

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not training or _keras.is_inferring_shapes():
            kernel = self._trained_kernel()
        elif _keras.current_scope() is None:
            self.normalize_weights()
            kernel = ops.copy(self.w.value)  # PyTorch needs it as it was, after another call.
        else:
            u, kernel = self._normalized()
            self.u.assign(u * _LONG)
        with replaced(self.layer, [(self.w, kernel)]):
            return self.layer(inputs)

    def normalize_weights(self) -> None:
        """Takes `power_iterations` steps towards the norm, and divides the kernel by it."""
        for variable, value in zip((self.u, self.w), self._normalized(), strict=True):
            variable.assign(ops.stop_gradient(value))

    def _normalized(self) -> tuple[Any, Any]:
        matrix, u = self._matrix(), widened(self.u.value)
        for _ in range(self.power_iterations):
            v = ops.stop_gradient(_unit(u @ ops.transpose(matrix)))
            u = ops.stop_gradient(_unit(v @ matrix))
        norm = ops.sum(v @ matrix * u)
        is_zero = norm == 0
        return ops.where(is_zero, _unit(self.u.value), u), self.w.value / ops.where(
            is_zero, 1, norm
        )

    def _trained_kernel(self) -> Any:
        u = widened(self.u.value)
        image = _unit(u) @ ops.transpose(self._matrix())
        norm = ops.sqrt(ops.maximum(ops.sum(image * image), 1e-24))
        return self.w.value / ops.where(ops.sum(u * u) > _LONG**2 / 2, norm, 1)

    def _matrix(self) -> Any:
        return ops.reshape(widened(self.w.value), (-1, self.w.shape[-1]))


def _unit(vector: Any) -> Any:
    return vector * ops.rsqrt(ops.maximum(ops.sum(vector * vector), 1e-12))
