"""What all the optimizers have of Keras 2: `lr`, their configs, and the order of their state."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from kerasx import _keras
from kerasx._messages import warn
from kerasx.addons.optimizers import _fused


class AddonsOptimizer(_keras.SteppedOptimizer):
    # These attributes are the constructor's arguments, besides those of Keras's base class.
    _SETTINGS: ClassVar[tuple[str, ...]] = ()

    _early_state: tuple[np.ndarray, ...] = ()
    learning_rate: Any

    @property
    def lr(self) -> Any:
        return self.learning_rate

    @lr.setter
    def lr(self, value: Any) -> None:
        self.learning_rate = value

    def build(self, variables: Sequence[keras.Variable]) -> None:
        # Keras's reader of `.h5` files builds an optimizer for no variables, then sets its state.
        if self.built or not variables:
            return
        with _keras.outside_traces():
            super().build(variables)
            self._make_slots(variables)
            if state := self._early_state:
                self._early_state = ()
                self._take_early_state(state)

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None: ...

    def _slots(self, variables: Sequence[keras.Variable], name: str) -> list[keras.Variable]:
        return [self.add_variable_from_reference(each, name) for each in variables]

    def _descend(self, variable: keras.Variable, rate: Any, direction: Any) -> None:
        if _fused.IS_TENSORFLOW:
            return _fused.descend(variable, rate, direction)
        self.assign_sub(variable, rate * direction)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the state. Before `build`, it may be in Keras 2's order, and waits until then."""
        if self.built:
            _assign(self.variables, weights)
        else:
            self._early_state = tuple(np.array(each) for each in weights)

    def _take_early_state(self, state: Sequence[np.ndarray]) -> None:
        """Assigns the values that `set_weights` was given before `build`.

        Keras 2 listed the count, and then the slots kind by kind, a wrapper's own first.
        """
        chain: list[keras.Optimizer] = [self]
        for each in chain:
            chain += _keras.inner_optimizers(each)
        kinds = [kind for each in chain for kind in _keras.slots_by_kind(each).values()]
        slots = [slot for kind in kinds for slot in kind if slot is not None]
        shapes = [each.shape for each in state]
        if shapes == [tuple(each.shape) for each in self.variables]:
            _assign(self.variables, state)
        elif shapes == [(), *(tuple(each.shape) for each in slots)]:
            _assign([chain[-1].variables[0], *slots], state)
        else:
            warn(f"The saved state of {self.name} doesn't fit its variables, so it starts afresh.")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._SETTINGS}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(**keras.saving.deserialize_keras_object(dict(config), custom_objects))


def _assign(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
