"""The recurrences of a linear-chain conditional random field."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx._model._arrays import widened

# The `CRF` layer gives this potential to masked steps that come before real ones. A mask would be
# lost on the way through `predict` or a cast, and lengths alone can't tell where the steps are.
GAP = -(2.0**100)
# This number stands in for minus infinity, which has no gradient.
_NEVER = -1e30
# If the transitions differ by at most this much, no path that matters underflows as a probability.
_WIDEST_FOR_PRODUCTS = 30.0


class Sequences:
    """A batch of potentials, with the real steps of each row moved to its front."""

    def __init__(self, potentials: Any, lengths: Any) -> None:
        if isinstance(potentials, keras.KerasTensor):
            raise TypeError(
                "The CRF functions need values, and got the symbolic tensors of a functional "
                "model. Call them in a layer or a training step, or use `CRFModelWrapper`."
            )
        potentials = widened(potentials)
        if len(potentials.shape) != 3:
            raise ValueError(
                "The potentials must have shape (batch, steps, tags). "
                f"Received: shape {tuple(potentials.shape)}"
            )
        batch, steps, self.tag_count = ops.shape(potentials)
        is_step = potentials[:, :, 0] != GAP
        seen = ops.cumsum(ops.cast(is_step, "int32"), axis=1)
        lengths = ops.reshape(ops.cast(ops.convert_to_tensor(lengths), "int32"), (batch, 1))
        positions = ops.arange(steps, dtype="int32")[None, :]
        starts = ops.arange(batch, dtype="int32")[:, None] * steps
        self.lengths = ops.minimum(lengths, seen[:, -1:])
        self.is_real = positions < self.lengths
        # Gaps go behind the steps, so this is a permutation of each row.
        self._places = starts + ops.where(is_step, seen - 1, seen[:, -1:] + positions - seen)
        cells = ops.reshape(starts + positions, (-1,))
        sources = ops.segment_sum(cells, ops.reshape(self._places, (-1,)), batch * steps)
        self._sources = ops.reshape(sources, (batch, steps))
        self.potentials = self.packed(potentials)

    def packed(self, values: Any) -> Any:
        """Values for each step, in the order of `potentials`, with zeros behind the real ones."""
        has_tags = len(values.shape) == 3
        rows = ops.reshape(values, (-1, ops.shape(values)[2]) if has_tags else (-1,))
        moved = ops.take(rows, self._sources, axis=0)
        return ops.where(self.is_real[:, :, None] if has_tags else self.is_real, moved, 0)

    def unpacked(self, tags: Any) -> Any:
        return ops.take(ops.reshape(tags, (-1,)), self._places)

    def transitions(self, given: Any) -> Any:
        matrix = ops.cast(ops.convert_to_tensor(given), self.potentials.dtype)
        count = self.potentials.shape[2]
        if count is not None and tuple(matrix.shape) != (count, count):
            raise ValueError(
                f"`transition_params` must have shape ({count}, {count}), for the potentials' "
                f"tags. Received: shape {tuple(matrix.shape)}"
            )
        return ops.maximum(matrix, _NEVER)

    def at_last_step(self, by_step: Any) -> Any:
        """Returns each row's values at its last step, from values of shape `(steps, batch, tags)`.

        An empty row gets the values of its first step.
        """
        batch = ops.shape(by_step)[1]
        rows = ops.relu(self.lengths[:, 0] - 1) * batch + ops.arange(batch, dtype="int32")
        return ops.take(ops.reshape(by_step, (-1, self.tag_count)), rows, axis=0)

    def unless_empty(self, values: Any) -> Any:
        return ops.where(self.is_real[:, 0], values, 0)

    def by_step(self) -> Any:
        return ops.transpose(self.potentials, (1, 0, 2))


def log_norm(sequences: Sequences, transitions: Any) -> Any:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        # TensorFlow's XLA has no gradient for a loop within a branch.
        if tf.__internal__.get_enclosing_xla_context():
            return _log_norm_by_logs(sequences, transitions)
    spread = ops.max(transitions) - ops.min(transitions)
    return ops.cond(
        spread <= _WIDEST_FOR_PRODUCTS,
        lambda: _log_norm_by_products(sequences, transitions),
        lambda: _log_norm_by_logs(sequences, transitions),
    )


def _log_norm_by_products(sequences: Sequences, transitions: Any) -> Any:
    """Returns the log normalizer, computed with probabilities.

    Each step is one matrix product of probabilities, which are rescaled to a sum of one.
    """
    scores = ops.maximum(sequences.by_step(), _NEVER)
    peaks = ops.stop_gradient(ops.max(scores, axis=2, keepdims=True))
    top = ops.stop_gradient(ops.max(transitions))
    odds, moves = ops.exp(scores - peaks), ops.exp(transitions - top)

    def step(incoming: Any, own: Any) -> Any:
        weights = incoming * own
        return (weights / ops.sum(weights, axis=1, keepdims=True)) @ moves

    sums = ops.sum(_states_before(step, ops.ones_like(odds[0]), odds) * odds, axis=2)
    terms = ops.transpose(ops.log(sums) + peaks[:, :, 0]) + top
    return sequences.unless_empty(ops.sum(ops.where(sequences.is_real, terms, 0), axis=1) - top)


def _log_norm_by_logs(sequences: Sequences, transitions: Any) -> Any:
    """Returns the log normalizer, computed with logarithms.

    It is exact however much the scores differ, as they do when some transitions are forbidden.
    """
    scores = ops.maximum(sequences.by_step(), _NEVER)

    def step(incoming: Any, own: Any) -> Any:
        return ops.logsumexp((incoming + own)[:, :, None] + transitions, axis=1)

    # Without `remat`, JAX sets memory aside for all pairs of tags, even in the other branch.
    step = keras.remat(step) if keras.backend.backend() == "jax" else step
    totals = _states_before(step, ops.zeros_like(scores[0]), scores) + scores
    return sequences.unless_empty(ops.logsumexp(sequences.at_last_step(totals), axis=1))


def best_paths(sequences: Sequences, transitions: Any) -> tuple[Any, Any]:
    """Viterbi's algorithm. The way back finds each tag again, which is quicker than noting all."""
    scores = sequences.by_step()

    def forward(incoming: Any, own: Any) -> Any:
        return ops.max(ops.expand_dims(incoming + own, 2) + transitions, axis=1)

    totals = _states_before(forward, ops.zeros_like(scores[0]), scores) + scores
    # An extra row stands for "no next tag", which is what the padding has.
    into, none = ops.pad(ops.transpose(transitions), ((0, 1), (0, 0))), sequences.tag_count
    is_real = ops.transpose(sequences.is_real)[:, :, None]
    choices = ops.concatenate([totals, ops.where(is_real, -float("inf"), float("inf"))], axis=2)
    into = ops.pad(ops.stop_gradient(into), ((0, 0), (0, 1)))

    def backward(following: Any, own: Any) -> Any:
        return ops.argmax(own + _rows(into, following), axis=1)

    last = ops.cast(ops.zeros_like(sequences.lengths[:, 0]) + none, "int32")
    tags = ops.flip(_scan(backward, last, ops.flip(ops.stop_gradient(choices), 0)), 0)
    tags = sequences.unpacked(ops.where(sequences.is_real, ops.transpose(tags), 0))
    return tags, sequences.unless_empty(ops.max(sequences.at_last_step(totals), axis=1))


def _rows(matrix: Any, numbers: Any) -> Any:
    """Returns rows of a matrix. `ops.take` would check for negative numbers in each loop step."""
    if keras.backend.backend() != "tensorflow":
        return matrix[numbers]
    import tensorflow as tf

    return tf.gather(matrix, numbers)


def _states_before(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    return ops.concatenate([first[None], _scan(step, first, inputs)[:-1]])


def _scan(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    """The state after each input.

    Keras's own scan has no gradient under TensorFlow's XLA, and a quadratic one on PyTorch.
    """
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.scan(step, inputs, first)
    if keras.backend.backend() == "torch":
        return ops.stack(list(itertools.accumulate(inputs.unbind(), step, initial=first))[1:])
    return ops.scan(lambda state, each: (step(state, each),) * 2, first, inputs)[1]
