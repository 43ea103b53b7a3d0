"""Adam with a step that is in proportion to each variable's norm."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx.addons.optimizers._moments import MomentOptimizer
from kerasx.addons.optimizers._names import Patterns, as_patterns, matching
from kerasx.losses._triplet import serializable


@serializable
class LAMB(MomentOptimizer):
    """Adam for large batches. The decay is part of the scaled step, which in Keras's it is not.

    Examples:
        >>> weight = keras.Variable([4.0])
        >>> tfa.optimizers.LAMB(0.25).apply([keras.ops.ones(1)], [weight])
        >>> round(float(weight.numpy()[0]), 4)
        3.0

    Args:
        learning_rate: The share of its norm by which a variable moves.
        beta_1: As in Adam.
        beta_2: As in Adam.
        epsilon: As in Adam.
        weight_decay: It times the variable is added to Adam's step.
        exclude_from_weight_decay: Regexes that are searched for in the variables' names.
        exclude_from_layer_adaptation: Regexes of the variables that take Adam's step unscaled. By
            default, those that aren't decayed.
        name: The optimizer's name.
        **kwargs: Keras 2's `lr` and `decay`, and those of any Keras optimizer.

    Reference:
        You et al. 2020, "Large Batch Optimization for Deep Learning".
    """

    _SETTINGS = ("beta_1", "beta_2", "epsilon", "exclude_from_layer_adaptation")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: Any = 0.0,
        exclude_from_weight_decay: Patterns = None,
        exclude_from_layer_adaptation: Patterns = None,
        name: str = "LAMB",
        **kwargs: Any,
    ) -> None:
        weight_decay = kwargs.pop("weight_decay_rate", weight_decay)
        kwargs.update(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, name=name)
        super().__init__(learning_rate, weight_decay, exclude_from_weight_decay, **kwargs)
        self.exclude_from_layer_adaptation = as_patterns(
            "exclude_from_layer_adaptation",
            exclude_from_layer_adaptation or exclude_from_weight_decay,
        )

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        super()._make_slots(variables)
        self._unadapted_ids = frozenset(matching(variables, self.exclude_from_layer_adaptation))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index, own, value = (
            self._index(variable),
            self._own(variable),
            ops.convert_to_tensor(variable),
        )
        gradient, rate = (ops.cast(each, value.dtype) for each in (gradient, learning_rate))
        _, power_1, power_2 = self._step_and_powers(value.dtype)
        mean = self._move(self._momentums[index], self.beta_1, gradient)
        square = self._move(self._velocities[index], self.beta_2, gradient * gradient)
        step = mean * (1 / (1 - power_1)) / (ops.sqrt(square * (1 / (1 - power_2))) + self.epsilon)
        if self._is_decayed(own):
            step = step + ops.cast(self._current_decay(), value.dtype) * value
        if id(own) not in self._unadapted_ids:
            size, length = (ops.sqrt(ops.sum(each * each)) for each in (value, step))
            rate = rate * ops.where((size > 0) & (length > 0), size / length, 1)
        self.assign_sub(variable, rate * step)
