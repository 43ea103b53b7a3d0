"""A kernel that is trained as a direction and a length."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._model import _extending
from kerasx._model._arrays import widened
from kerasx.addons.layers._replacing import replaced
from kerasx.losses import _replicas
from kerasx.losses._triplet import serializable

# These are the values of `initialized`. A step on JAX can't assign to a trainable variable, so
# there the first batch's changes to `g` and the bias go into the spare variables, and are added.
_NOT_YET, _IN_PLACE, _IN_SPARES = 0, 1, 2


@serializable
class WeightNormalization(keras.layers.Wrapper):
    """Gives a layer the kernel `g * v / norm(v)`, where `v` is its own, with a `g` for each unit.

    Examples:
        >>> layer = tfa.layers.WeightNormalization(keras.layers.Dense(3))
        >>> tuple(layer(x).shape), tuple(layer.g.shape)
        ((128, 3), (3,))

    Args:
        layer: A layer with a `kernel`. Of an RNN, the recurrent kernel is normalized.
        data_init: Whether the first batch sets `g` and the bias, from the mean and the spread of
            the layer's outputs. Otherwise `g` starts as the norm of `v`.
        **kwargs: Those of any layer.

    Reference:
        Salimans and Kingma 2016, "Weight Normalization".
    """

    def __init__(self, layer: keras.Layer, data_init: bool = True, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.data_init = data_init
        self.is_rnn = isinstance(layer, keras.layers.RNN)
        self.supports_masking = layer.supports_masking

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        kernel = getattr(self._owner, "recurrent_kernel" if self.is_rnn else "kernel", None)
        if not isinstance(kernel, keras.Variable):
            raise ValueError(
                "`layer` must have a `kernel` that is a variable. "
                f"Received: layer={type(self.layer).__name__}"
            )

        def norm(shape: Any, dtype: Any = None) -> Any:
            return _norm(widened(kernel.value))

        start, settings = (
            "ones" if self.data_init else norm,
            {"autocast": False, "trainable": False},
        )
        self.g = self.add_weight(kernel.shape[-1:], start, kernel.dtype, autocast=False, name="g")
        self.v = kernel
        self.initialized = self.add_weight((), "zeros", "float32", name="initialized", **settings)
        if keras.backend.backend() == "jax" and not self.data_init:
            _extending.extend(self.g, before=(_Length,))
            self.g.start_from = self._start_length
        # Addons keeps a copy of the layer here, so its files have a value for each spare.
        self._spares = [
            self.add_weight(each.shape, "zeros", each.dtype, name=f"spare_{each.name}", **settings)
            for each in (self.layer.weights if self.data_init else ())
        ]

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not _keras.is_inferring_shapes():
            self._initialize(inputs)
        with replaced(self._owner, zip((self.v, self._bias), self._kernel_and_bias(), strict=True)):
            return self.layer(inputs, training=training)

    def remove(self) -> keras.Layer:
        """Returns the inner layer, with weights that give this one's outputs."""
        kernel, bias = self._kernel_and_bias()
        self.v.assign(kernel)
        self.g.assign(_norm(self.v.value))
        if bias is not None:
            self._bias.assign(bias)
        self.initialized.assign(ops.minimum(self.initialized, _IN_PLACE))
        return self.layer

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def finalize_state(self) -> None:
        """Keras calls this after it has read an `.h5` file, in which `g` may not be set yet."""
        self._start_length()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_init": self.data_init}

    @property
    def _owner(self) -> keras.Layer:
        return self.layer.cell if self.is_rnn else self.layer

    @property
    def _bias(self) -> Any:
        return getattr(self.layer, "bias", None)

    def _start_length(self) -> None:
        if not (self.data_init or self.initialized.numpy()):
            self.g.assign(_norm(self.v.value))

    def _spare(self, variable: keras.Variable) -> keras.Variable:
        return next(
            s for s, v in zip(self._spares, self.layer.weights, strict=True) if v is variable
        )

    def _kernel_and_bias(self) -> tuple[Any, Any]:
        direction, length = widened(self.v.value), self.g.value
        bias = None if self._bias is None else widened(self._bias.value)
        if self.data_init:
            is_added = self.initialized.value == _IN_SPARES
            first_row = self._spare(self.v).value[(0,) * (len(self.v.shape) - 1)]
            length = length + ops.where(is_added, first_row, 0)
            if bias is not None:
                bias = bias + ops.where(is_added, self._spare(self._bias).value, 0)
        return direction * (length / _norm(direction)), bias

    def _initialize(self, inputs: Any) -> None:
        is_due = self.initialized.value == _NOT_YET
        if _replicas.count() > 1:
            with _keras.outside_traces():
                if self.data_init and not self.initialized.numpy():
                    raise ValueError(
                        "With `data_init=True` on several devices, call the model on one batch "
                        "before `fit`, so that all start from the same weights."
                    )
        elif _keras.current_scope() is None and keras.backend.backend() == "tensorflow":
            ops.cond(is_due, lambda: self._start_in_place(inputs), lambda: None)
        elif _keras.current_scope() is None:
            if self.initialized.numpy() == _NOT_YET:
                self._start_in_place(inputs)
        elif self.data_init:
            self._start_in_spares(inputs, is_due)
        else:
            self.initialized.assign(_IN_PLACE)

    def _start_in_place(self, inputs: Any) -> None:
        if self.data_init:
            for variable, value in self._fitted_to(inputs):
                variable.assign(value)
        else:
            self.g.assign(_norm(widened(ops.stop_gradient(self.v.value))))
        self.initialized.assign(_IN_PLACE)

    def _start_in_spares(self, inputs: Any, is_due: Any) -> None:
        spares = [self._spare(each) for each in (self.v, self._bias) if each is not None]

        def changes() -> list[Any]:
            # A nested scope keeps what the inner layer assigns from leaving this branch.
            values = dict(_keras.scope_values(_keras.current_scope()))
            with keras.StatelessScope() as scope:
                _keras.scope_values(scope).update(values)
                found = [value - widened(each.value) for each, value in self._fitted_to(inputs)]
            pairs = zip(found, spares, strict=True)
            return [ops.cast(ops.broadcast_to(each, s.shape), s.dtype) for each, s in pairs]

        values = ops.cond(is_due, changes, lambda: [each.value for each in spares])
        for spare, value in zip(spares, values, strict=True):
            spare.assign(ops.stop_gradient(value))
        self.initialized.assign(ops.where(is_due, _IN_SPARES, self.initialized.value))

    def _fitted_to(self, inputs: Any) -> list[tuple[keras.Variable, Any]]:
        """`g` and the bias, each with the value that this batch gives it."""
        with contextlib.ExitStack() as undo:
            if not self.is_rnn and hasattr(self.layer, "activation"):
                undo.callback(_keras.shadow(self.layer, "activation", None))
            outputs = widened(ops.stop_gradient(self.layer(inputs)))
        if getattr(self.layer, "data_format", None) == "channels_first":
            outputs = ops.moveaxis(outputs, 1, -1)
        mean, variance = ops.moments(outputs, list(range(len(outputs.shape) - 1)))
        scale, (repeats, rest) = ops.rsqrt(variance + 1e-10), divmod(self.g.shape[0], mean.shape[0])
        if rest:
            raise ValueError(
                f"`data_init=True` needs a kernel whose last axis has the {mean.shape[0]} outputs. "
                f"Received: a kernel of shape {tuple(self.v.shape)}"
            )
        fitted = [(self.g, self.g.value * ops.tile(scale, [repeats]))]
        return fitted if self._bias is None else [*fitted, (self._bias, -mean * scale)]


class _Length(keras.Variable):
    """A step on JAX can't set `g`, so until the first call it is set whenever it is read."""

    start_from: Callable[[], None]

    @property
    def value(self) -> Any:
        if _keras.current_scope() is None and not _keras.is_inferring_shapes():
            with _keras.outside_traces():
                self.start_from()
        return super().value


def _norm(kernel: Any) -> Any:
    squares = ops.sum(kernel * kernel, axis=tuple(range(len(kernel.shape) - 1)))
    return ops.sqrt(ops.maximum(squares, 1e-12))
