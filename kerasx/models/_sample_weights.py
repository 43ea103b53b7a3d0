"""Shares out weights by output among terms that each see all outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

_ADVICE = "Name each term for its output, or give one array of weights."


@dataclasses.dataclass
class Pairing:
    by_term: dict[str, Any]
    # The guess matters only if the outputs' weights differ, and often they don't, as
    # Keras repeats a single array for each of the labels.
    doubt: str | None = None
    is_complete: bool = True


def pair(terms: Sequence[str], sample_weight: Any, output_names: Sequence[str]) -> Pairing:
    """A term gets the weights of the output that it is named for, or else that in its position."""
    weights = keras.tree.flatten(sample_weight)
    if len(weights) == 1:
        return Pairing(dict.fromkeys(terms, weights[0]))
    is_keyed = isinstance(sample_weight, Mapping)
    if is_keyed or len(output_names) != len(weights):
        paths = keras.tree.flatten_with_path(sample_weight)
        output_names = ["/".join(map(str, path)) for path, _ in paths]
    by_output = dict(zip(output_names, weights, strict=True))
    unnamed = [term for term in terms if term not in by_output]
    unclaimed = [name for name in by_output if name not in terms]
    is_complete = not unnamed or len(unnamed) == len(unclaimed)
    guesses = dict(zip(unnamed, unclaimed if is_complete else [], strict=False))
    doubt = None
    if not is_complete:
        guesses = dict.fromkeys(unnamed, output_names[0])
        doubt = (
            f"`sample_weight` has weights for the outputs {list(by_output)}, and the terms "
            f"{unnamed} belong to none of them. {_ADVICE}"
        )
    elif guesses and is_keyed:
        doubt = f"The terms got `sample_weight` in the order of its keys: {guesses}. {_ADVICE}"
    by_term = {term: by_output[guesses.get(term, term)] for term in terms}
    return Pairing(by_term, doubt, is_complete)


def differ(sample_weight: Any) -> Any:
    first, *others = keras.tree.flatten(sample_weight)
    if any(each is None or first is None or each.shape != first.shape for each in others):
        return True
    return ops.any(ops.stack([ops.any(each != first) for each in others]))
