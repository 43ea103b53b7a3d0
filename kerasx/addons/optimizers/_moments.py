"""The running means of the gradient and of its square, as the relatives of Adam keep them."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._messages import check_number
from kerasx.addons.optimizers._decaying import DecayingOptimizer


class MomentOptimizer(DecayingOptimizer):
    def __init__(
        self, *args: Any, beta_1: float, beta_2: float, epsilon: float | None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.beta_1 = check_number("beta_1", beta_1, 0, 1)
        self.beta_2 = check_number("beta_2", beta_2, 0, 1)
        self.epsilon = check_number("epsilon", epsilon or keras.backend.epsilon(), 0)

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        super()._make_slots(variables)
        self._momentums = self._slots(variables, "momentum")
        self._velocities = self._slots(variables, "velocity")

    def _move(self, slot: keras.Variable, beta: float, target: Any) -> Any:
        """Takes a running mean one step, and returns it."""
        moved = slot.value * beta + target * (1 - beta)
        self.assign(slot, moved)
        return moved

    def _step_and_powers(self, dtype: Any) -> tuple[Any, Any, Any]:
        """This update's number, from 1, and both betas to that power."""
        step = ops.cast(self.iterations + 1, dtype)
        first, second = (ops.convert_to_tensor(each, dtype) for each in (self.beta_1, self.beta_2))
        return step, first**step, second**step
