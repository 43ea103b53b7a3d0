"""Attention with the arguments, the weights and the order of inputs that addons has."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_int
from kerasx._model._arrays import widened
from kerasx.losses._triplet import serializable

_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


@serializable
class MultiHeadAttention(keras.Layer):
    """Is called on `[query, key, value]`, or on `[query, key]` if the keys are the values.

    A `mask` has the shape `(..., queries, keys)` or `(..., heads, queries, keys)`, and is zero
    where a query must not attend. Keras's own masks of padding aren't used.

    Examples:
        >>> query, key = np.ones((2, 3, 4)), np.ones((2, 5, 6))
        >>> tuple(tfa.layers.MultiHeadAttention(head_size=8, num_heads=2)([query, key]).shape)
        (2, 3, 6)

    Args:
        head_size: The width of each head.
        num_heads: The number of heads.
        output_size: The width of the outputs. By default, that of the values.
        dropout: The share of the attention's coefficients that training drops.
        use_projection_bias: Whether the outputs get a bias.
        return_attn_coef: Whether the coefficients are returned after the outputs.
        kernel_initializer: As in `Dense`.
        kernel_regularizer: As in `Dense`.
        kernel_constraint: As in `Dense`.
        bias_initializer: As in `Dense`.
        bias_regularizer: As in `Dense`.
        bias_constraint: As in `Dense`.
        **kwargs: Those of any layer.

    Reference:
        Vaswani et al. 2017, "Attention Is All You Need".
    """

    def __init__(
        self,
        head_size: int,
        num_heads: int,
        output_size: int | None = None,
        dropout: float = 0.0,
        use_projection_bias: bool = True,
        return_attn_coef: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_initializer: Any = "zeros",
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head_size = check_int("head_size", head_size)
        self.num_heads = check_int("num_heads", num_heads)
        self.output_size = None if output_size is None else check_int("output_size", output_size)
        self.use_projection_bias, self.return_attn_coef = use_projection_bias, return_attn_coef
        self.dropout = keras.layers.Dropout(dropout, dtype=self.dtype_policy)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def build(self, input_shape: Any) -> None:
        heads, size, width = self.num_heads, self.head_size, self._width(input_shape)
        self.query_kernel = self._weight("query_kernel", heads, input_shape[0][-1], size)
        self.key_kernel = self._weight("key_kernel", heads, input_shape[1][-1], size)
        self.value_kernel = self._weight("value_kernel", heads, input_shape[-1][-1], size)
        self.projection_kernel = self._weight("projection_kernel", heads, size, width)
        has_bias = self.use_projection_bias
        self.projection_bias = self._weight("projection_bias", width) if has_bias else None

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        query, key, value = inputs[0], inputs[1], inputs[-1]
        mask = None if isinstance(mask, list | tuple) else mask  # Keras passes one for each input.
        _check_lengths(query, key, value, mask)
        query = ops.einsum("...qi,hio->...qho", query, self.query_kernel) * self.head_size**-0.5
        key = ops.einsum("...ki,hio->...kho", key, self.key_kernel)
        value = ops.einsum("...ki,hio->...kho", value, self.value_kernel)
        logits = widened(ops.einsum("...qho,...kho->...hqk", query, key))
        if mask is not None:
            mask = mask if len(mask.shape) == len(logits.shape) else ops.expand_dims(mask, -3)
            logits = logits - 1e10 * (1 - ops.cast(mask, logits.dtype))
        shares = ops.cast(ops.softmax(logits), self.compute_dtype)
        heads = ops.einsum("...hqk,...kho->...qho", self.dropout(shares, training=training), value)
        outputs = ops.einsum("...qhi,hio->...qo", heads, self.projection_kernel)
        outputs = outputs if self.projection_bias is None else outputs + self.projection_bias
        return (outputs, shares) if self.return_attn_coef else outputs

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        *rows, queries, _ = input_shape[0]
        outputs = (*rows, queries, self._width(input_shape))
        shares = (*rows, self.num_heads, queries, input_shape[1][-2])
        return (outputs, shares) if self.return_attn_coef else outputs

    def get_config(self) -> dict[str, Any]:
        plain = ("head_size", "num_heads", "output_size", "use_projection_bias", "return_attn_coef")
        config = {name: getattr(self, name) for name in plain} | {"dropout": self.dropout.rate}
        for kind, module in _KINDS.items():
            for name in (f"kernel_{kind}", f"bias_{kind}"):
                config[name] = module.serialize(getattr(self, name))
        return {**super().get_config(), **config}

    def _width(self, shapes: Any) -> int:
        if len(shapes) not in (2, 3) or not isinstance(shapes[0], list | tuple):
            raise ValueError(
                "The inputs must be a list `[query, key]` or `[query, key, value]`. "
                f"Received: inputs of shape {shapes}"
            )
        return self.output_size or shapes[-1][-1]

    def _weight(self, name: str, *shape: int) -> keras.Variable:
        settings = {kind: getattr(self, f"{name.partition('_')[2]}_{kind}") for kind in _KINDS}
        # An initializer keeps its seed, and would give kernels of one shape the same values.
        if isinstance(start := settings["initializer"], keras.Initializer):
            settings["initializer"] = start.from_config(start.get_config())
        return self.add_weight(shape=shape, name=name, **settings)


def _check_lengths(query: Any, key: Any, value: Any, mask: Any) -> None:
    lengths = query.shape[-2], key.shape[-2]
    if len({key.shape[-2], value.shape[-2]} - {None}) > 1:
        raise ValueError(
            "There must be as many values as keys. "
            f"Received: shapes {tuple(key.shape)} and {tuple(value.shape)}"
        )
    pairs = () if mask is None else zip(lengths, mask.shape[-2:], strict=False)
    if mask is not None and (len(mask.shape) < 2 or any(len({*n} - {None}) > 1 for n in pairs)):
        raise ValueError(
            f"`mask` must end in the numbers of queries and keys, {lengths}. "
            f"Received: a mask of shape {tuple(mask.shape)}"
        )
