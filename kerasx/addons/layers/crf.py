"""A linear-chain conditional random field as a layer."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_int
from kerasx.addons.text import _chain
from kerasx.addons.text.crf import crf_decode
from kerasx.losses._triplet import serializable


@serializable
class CRF(keras.Layer):
    """Returns `[tags, potentials, sequence_lengths, chain_kernel]` for a batch of sequences.

    The last three go into `text.crf_log_likelihood`, or `text.CRFModelWrapper` trains it. A mask
    may hide steps anywhere. The layer computes in float32 under mixed precision.

    Examples:
        >>> tags, potentials, lengths, chain = tfa.layers.CRF(3)(np.ones((2, 5, 4)))
        >>> tuple(tags.shape), tuple(potentials.shape), tuple(chain.shape)
        ((2, 5), (2, 5, 3), (3, 3))

    Args:
        units: The number of tags.
        chain_initializer: For the scores of going from one tag to the next.
        use_boundary: Whether each tag has a score for starting a sequence, and one for ending it.
        boundary_initializer: For those.
        use_kernel: Whether a dense layer makes the potentials. Otherwise the inputs are those.
        **kwargs: Those of any layer.

    Reference:
        Lafferty et al. 2001, "Conditional Random Fields".
    """

    def __init__(
        self,
        units: int,
        chain_initializer: Any = "orthogonal",
        use_boundary: bool = True,
        boundary_initializer: Any = "zeros",
        use_kernel: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.units, self.use_boundary = check_int("units", units), use_boundary
        self.use_kernel = use_kernel
        self.chain_initializer = keras.initializers.get(chain_initializer)
        self.boundary_initializer = keras.initializers.get(boundary_initializer)
        self.input_spec = keras.InputSpec(ndim=3, axes=None if use_kernel else {2: units})
        self.chain_kernel = self._scores("chain_kernel", (units, units), self.chain_initializer)
        if use_boundary:
            self.left_boundary = self._scores("left_boundary", (units,), self.boundary_initializer)
            self.right_boundary = self._scores(
                "right_boundary", (units,), self.boundary_initializer
            )
        if use_kernel:
            self.dense = keras.layers.Dense(units, dtype=self.variable_dtype, name="dense")

    def _scores(self, name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
        return self.add_weight(shape, initializer, autocast=False, name=name)

    def build(self, input_shape: Any) -> None:
        if self.use_kernel and not self.dense.built:
            self.dense.build(input_shape)

    def call(self, inputs: Any, mask: Any = None) -> list[Any]:
        potentials = ops.cast(inputs, self.variable_dtype)
        potentials = self.dense(potentials) if self.use_kernel else potentials
        is_real = ops.cast(ops.ones_like(potentials[:, :, 0]) if mask is None else mask, "bool")
        seen = ops.cumsum(ops.cast(is_real, "int32"), axis=1)
        lengths = seen[:, -1]
        if self.use_boundary:
            for number, scores in (1, self.left_boundary), (lengths[:, None], self.right_boundary):
                is_there = ops.cast(is_real & (seen == number), potentials.dtype)
                potentials = potentials + is_there[:, :, None] * scores.value
        if mask is not None:
            is_gap = ~is_real & (seen < lengths[:, None])
            potentials = ops.where(is_gap[:, :, None], _chain.GAP, potentials)
        chain = self.chain_kernel.value
        tags, _ = crf_decode(ops.stop_gradient(potentials), ops.stop_gradient(chain), lengths)
        return [tags, potentials, lengths, chain * 1]

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> list[keras.KerasTensor]:
        batch, steps, _ = inputs.shape
        return [
            keras.KerasTensor((batch, steps), "int32"),
            keras.KerasTensor((batch, steps, self.units), self.variable_dtype),
            keras.KerasTensor((batch,), "int32"),
            keras.KerasTensor((self.units, self.units), self.variable_dtype),
        ]

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> list[Any]:
        return [previous_mask, previous_mask, None, None]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "chain_initializer": keras.initializers.serialize(self.chain_initializer),
            "use_boundary": self.use_boundary,
            "boundary_initializer": keras.initializers.serialize(self.boundary_initializer),
            "use_kernel": self.use_kernel,
        }
