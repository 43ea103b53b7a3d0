"""The values that JAX's loops take out of a model's variables while they run."""

from typing import Any

import keras

from kerasx._keras._checks import require

_GROUPS = ("trainable", "non_trainable", "optimizer", "metrics")


class RemembersLentState:
    """A mixin with which `sync_state` can give the values back, even if the first step fails.

    Keras empties the variables before a step, and notes their values only after it.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if keras.backend.backend() == "jax":
            require(keras.Model, "_get_jax_state")

    def _get_jax_state(self, **wanted: bool) -> tuple[list[Any], ...]:
        state = super()._get_jax_state(**wanted)  # type: ignore[misc]
        names = [name for group in _GROUPS if wanted.get(name := f"{group}_variables")]
        self._jax_state = dict(zip(names, state, strict=True))
        return state
