"""Scores, likelihoods and best paths of a linear-chain conditional random field.

Potentials have shape `(batch, steps, tags)`, and tags `(batch, steps)`. A transition from the tag
`i` to `j` scores `transition_params[i, j]`. Steps beyond a row's length don't count.
"""

from typing import Any

import keras
from keras import ops

from kerasx._model._arrays import widened
from kerasx.addons.text import _chain
from kerasx.addons.text._chain import Sequences


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[Any, Any]:
    """The log probability of each row's tags.

    Examples:
        >>> scores = np.zeros((1, 3, 2))
        >>> logs, _ = tfa.text.crf_log_likelihood(scores, [[0, 1, 0]], [2], np.ones((2, 2)))
        >>> round(float(keras.ops.exp(logs[0])), 4)
        0.25

    Args:
        inputs: The potentials, of shape `(batch, steps, tags)`.
        tag_indices: The tags, of shape `(batch, steps)`. One that doesn't exist gives NaN.
        sequence_lengths: The number of real steps in each row.
        transition_params: The score from each tag to each. By default, a new variable.

    Returns:
        The log probabilities, in float32 at least, and `transition_params`.
    """
    sequences = Sequences(inputs, sequence_lengths)
    if transition_params is None:
        shape = (sequences.potentials.shape[2],) * 2
        transition_params = keras.Variable(keras.initializers.GlorotUniform()(shape))
    transitions = sequences.transitions(transition_params)
    score = _path_score(sequences, tag_indices, transitions)
    return score - _chain.log_norm(sequences, transitions), transition_params


def crf_decode(potentials: Any, transition_params: Any, sequence_length: Any) -> tuple[Any, Any]:
    """Each row's best tags, with 0 for the padding, and their score.

    Examples:
        >>> tags, _ = tfa.text.crf_decode([[[0.0, 2.0], [1.0, 0.0]]], 3 * np.eye(2), [2])
        >>> keras.ops.convert_to_numpy(tags).tolist()
        [[1, 1]]
    """
    sequences = Sequences(potentials, sequence_length)
    return _chain.best_paths(sequences, sequences.transitions(transition_params))


def crf_constrained_decode(
    potentials: Any, tag_bitmap: Any, transition_params: Any, sequence_length: Any
) -> tuple[Any, Any]:
    """`crf_decode` among the tags that `tag_bitmap` allows at each step.

    Examples:
        >>> tags, _ = tfa.text.crf_constrained_decode([[[9.0, 0.0]]], [[[0, 1]]], np.eye(2), [1])
        >>> int(tags[0, 0])
        1
    """
    return crf_decode(
        crf_filtered_inputs(potentials, tag_bitmap), transition_params, sequence_length
    )


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[int], float]:
    """`crf_decode` for one sequence of shape `(steps, tags)`, with a list and a number as results.

    Examples:
        >>> tfa.text.viterbi_decode(np.array([[0.0, 2.0], [1.0, 0.0]]), 3 * np.eye(2))
        ([1, 1], 5.0)
    """
    found = crf_decode(widened(score)[None], transition_params, [len(score)])
    tags, best = (ops.convert_to_numpy(each)[0].tolist() for each in found)
    return tags, best


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> Any:
    """The log of the sum, over all of a row's paths, of the exponential of their score.

    Examples:
        >>> round(float(tfa.text.crf_log_norm(np.zeros((1, 1, 2)), [1], np.eye(2))[0]), 3)
        0.693
    """
    sequences = Sequences(inputs, sequence_lengths)
    return _chain.log_norm(sequences, sequences.transitions(transition_params))


def crf_sequence_score(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any
) -> Any:
    """The sum of the potentials and the transitions along each row's tags.

    Examples:
        >>> float(tfa.text.crf_sequence_score(np.ones((1, 2, 2)), [[1, 1]], [2], np.eye(2))[0])
        3.0
    """
    sequences = Sequences(inputs, sequence_lengths)
    return _path_score(sequences, tag_indices, sequences.transitions(transition_params))


def crf_multitag_sequence_score(
    inputs: Any, tag_bitmap: Any, sequence_lengths: Any, transition_params: Any
) -> Any:
    """`crf_log_norm` over the paths that `tag_bitmap` allows.

    Examples:
        >>> scores, allowed = [[[2.0, 9.0]]], [[[1, 0]]]
        >>> float(tfa.text.crf_multitag_sequence_score(scores, allowed, [1], np.eye(2))[0])
        2.0
    """
    return crf_log_norm(
        crf_filtered_inputs(inputs, tag_bitmap), sequence_lengths, transition_params
    )


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> Any:
    """The sum of the potentials along each row's tags.

    Examples:
        >>> float(tfa.text.crf_unary_score([[1, 0]], [2], [[[1.0, 2.0], [3.0, 4.0]]])[0])
        5.0
    """
    sequences = Sequences(inputs, sequence_lengths)
    return _unary(sequences, _packed_tags(sequences, tag_indices))


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> Any:
    """The sum of the transitions along each row's tags.

    Examples:
        >>> float(tfa.text.crf_binary_score([[1, 1, 1]], [2], np.eye(2))[0])
        1.0
    """
    transitions, tags = widened(transition_params), ops.convert_to_tensor(tag_indices)
    nothing = ops.zeros((*ops.shape(tags), transitions.shape[0]), transitions.dtype)
    return crf_sequence_score(nothing, tags, sequence_lengths, transitions)


def crf_filtered_inputs(inputs: Any, tag_bitmap: Any) -> Any:
    """The potentials, with minus infinity for the tags that `tag_bitmap` doesn't allow.

    Examples:
        >>> float(tfa.text.crf_filtered_inputs([[[1.0, 2.0]]], [[[0, 1]]])[0, 0, 0])
        -inf
    """
    potentials, is_allowed = widened(inputs), ops.cast(ops.convert_to_tensor(tag_bitmap), "bool")
    return ops.where(is_allowed | (potentials == _chain.GAP), potentials, -float("inf"))


def _packed_tags(sequences: Sequences, tag_indices: Any) -> Any:
    tags = ops.cast(ops.convert_to_tensor(tag_indices), "int32")
    tags = tags[:, :, 0] if tuple(tags.shape[2:]) == (1,) else tags
    wanted = tuple(sequences.potentials.shape[:2])
    sizes = zip(tags.shape, wanted, strict=False)
    if len(tags.shape) != 2 or any(len({*each} - {None}) > 1 for each in sizes):
        raise ValueError(
            f"`tag_indices` must be tag numbers of shape {wanted}, and not one-hot. "
            f"Received: shape {tuple(tags.shape)}"
        )
    return sequences.packed(tags)


def _unary(sequences: Sequences, tags: Any) -> Any:
    is_chosen = tags[:, :, None] == ops.arange(sequences.tag_count, dtype="int32")
    scores = ops.sum(ops.where(is_chosen, sequences.potentials, 0), axis=(1, 2))
    # A compiled step can't raise, and JAX would take the nearest tag for one that doesn't exist.
    is_known = ops.all((tags >= 0) & (tags < sequences.tag_count), axis=1)
    return ops.where(is_known, scores, float("nan"))


def _path_score(sequences: Sequences, tag_indices: Any, transitions: Any) -> Any:
    tags, count = _packed_tags(sequences, tag_indices), sequences.tag_count
    safe = ops.clip(tags, 0, count - 1)
    moves = ops.take(ops.reshape(transitions, (-1,)), safe[:, :-1] * count + safe[:, 1:])
    return _unary(sequences, tags) + ops.sum(ops.where(sequences.is_real[:, 1:], moves, 0), axis=1)
