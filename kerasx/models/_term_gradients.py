"""The gradient of each term of a loss: what the diagnostics say of them, and their aggregate."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._messages import check_choice, check_int
from kerasx.models import _backend, _conflicts

# A variable's stack is a matrix with a flat gradient for each term, or None if it has none.
Stacks = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class GradientOptions:
    """The arguments that `StepModel.compile` adds to Keras's."""

    aggregation: str = "sum"
    diagnostics: bool | str = False
    diagnostics_every: int = 1

    def __post_init__(self) -> None:
        check_choice("aggregation", self.aggregation, _conflicts.AGGREGATIONS)
        check_choice("diagnostics", self.diagnostics, (False, True, "terms", None))
        if check_int("diagnostics_every", self.diagnostics_every) > 1 and not self.logs_terms:
            raise ValueError(
                '`diagnostics_every` needs `diagnostics="terms"`. '
                f"Received: diagnostics={self.diagnostics!r}"
            )

    @property
    def logs_terms(self) -> bool:
        return self.diagnostics == "terms"

    @property
    def needs_terms(self) -> bool:
        return self.logs_terms or self.aggregation != "sum"

    def config(self) -> dict[str, Any]:
        """Defaults are left out, as a subclass's `compile` may not take these arguments."""
        given = dataclasses.asdict(self).items()
        return {name: value for name, value in given if value != getattr(GradientOptions, name)}


def over_replicas(stacks: Stacks) -> list[Any]:
    stacks = [None if each is None else _as(each, "float32") for each in stacks]
    return _backend.sum_over_replicas(stacks) if _backend.replicas() > 1 else stacks


def gram_matrix(stacks: Stacks, count: int, scale: Any) -> Any:
    """The inner products of the terms' gradients over all variables, without the loss scale."""
    present = (each for each in stacks if each is not None)
    unscaled = (each if scale is None else each / ops.cast(scale, "float32") for each in present)
    return sum(
        (each @ ops.transpose(each) for each in unscaled), ops.zeros((count, count), "float32")
    )


def gradient_from(row: Any, variable: keras.Variable) -> Any:
    return None if row is None else _as(ops.reshape(row, variable.shape), variable.dtype)


def _as(tensor: Any, dtype: str) -> Any:
    """On PyTorch, a cast that changes nothing takes as long as a small product."""
    is_so = keras.backend.standardize_dtype(tensor.dtype) == dtype
    return tensor if is_so else ops.cast(tensor, dtype)


def log_names(terms: Sequence[str]) -> list[str]:
    cosines = (f"{first}_{second}_cosine" for first, second in itertools.combinations(terms, 2))
    return [*(f"{term}_gradient_norm" for term in terms), *cosines]


def log_values(norms: Any, cosines: Any) -> Any:
    """Returns one vector, in the order of `log_names`."""
    count = norms.shape[0]
    pairs = np.flatnonzero(np.triu(np.ones((count, count)), 1)).astype("int32")
    return ops.concatenate([norms, ops.take(ops.reshape(cosines, (-1,)), pairs)])
