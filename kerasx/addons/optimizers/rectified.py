"""Relatives of Adam that trust the second moment only once it has seen enough steps."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from kerasx._messages import check_number
from kerasx.addons.optimizers._moments import MomentOptimizer
from kerasx.losses._triplet import serializable


@serializable
class RectifiedAdam(MomentOptimizer):
    """RAdam: steps by momentum alone at first, and then fades Adam's scaling in.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> tfa.optimizers.RectifiedAdam(0.25).apply([keras.ops.ones(1)], [weight])
        >>> round(float(weight.numpy()[0]), 4)
        0.75

    Args:
        learning_rate: As in Adam.
        beta_1: As in Adam.
        beta_2: As in Adam.
        epsilon: As in Adam.
        weight_decay: A number or a schedule. The learning rate multiplies it.
        amsgrad: As in Adam.
        sma_threshold: The effective number of steps from which the second moment is used.
        total_steps: With more than 0, the rate rises from zero, and falls to `min_lr` by this step.
        warmup_proportion: The share of `total_steps` in which it rises.
        min_lr: The last rate.
        name: The optimizer's name.
        **kwargs: Keras 2's `lr` and `decay`, and those of any Keras optimizer.

    Reference:
        Liu et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond".
    """

    _SETTINGS: ClassVar[tuple[str, ...]] = (
        *("beta_1", "beta_2", "epsilon", "amsgrad", "sma_threshold"),
        *("total_steps", "warmup_proportion", "min_lr"),
    )
    rectify = True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "RectifiedAdam",
        **kwargs: Any,
    ) -> None:
        kwargs.update(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, name=name)
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.amsgrad = amsgrad
        self.sma_threshold = check_number("sma_threshold", sma_threshold, 4)
        self.total_steps = int(check_number("total_steps", total_steps, 0))
        self.warmup_proportion = check_number("warmup_proportion", warmup_proportion, 0, 1)
        self.min_lr = check_number("min_lr", min_lr, 0)

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        super()._make_slots(variables)
        if self.amsgrad:
            self._velocity_hats = self._slots(variables, "velocity_hat")

    def _begin_update(self, variables: list[keras.Variable], rate: Any) -> Any:
        if self.total_steps:
            step = ops.cast(self.iterations + 1, rate.dtype)
            rising = self.total_steps * self.warmup_proportion
            fallen = ops.minimum((step - rising) / max(self.total_steps - rising, 1), 1)
            later = rate + (self.min_lr - rate) * fallen
            rate = ops.where(step <= rising, rate * step / rising, later)
        self._shrink(variables, rate * ops.cast(self._current_decay(), rate.dtype))
        return rate

    def _second_moment(self, slot: keras.Variable, gradient: Any, mean: Any) -> Any:
        return self._move(slot, self.beta_2, gradient * gradient)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._index(variable)
        gradient, rate = (ops.cast(each, variable.dtype) for each in (gradient, learning_rate))
        step, power_1, power_2 = self._step_and_powers(variable.dtype)
        mean = self._move(self._momentums[index], self.beta_1, gradient)
        square = self._second_moment(self._velocities[index], gradient, mean)
        if self.amsgrad:
            square = ops.maximum(self._velocity_hats[index], square)
            self.assign(self._velocity_hats[index], square)
        spread = ops.sqrt(square * (1 / (1 - power_2))) + self.epsilon
        rate = rate / (1 - power_1)
        if self.rectify:
            longest = 2 / (1 - ops.convert_to_tensor(self.beta_2, variable.dtype)) - 1
            length = longest - 2 * step * power_2 / (1 - power_2)
            trust = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
            is_trusted = length >= self.sma_threshold
            rate = ops.where(is_trusted, rate * ops.sqrt(trust), rate)
            spread = ops.where(is_trusted, spread, 1)
        self.assign_sub(variable, rate * mean / spread)


@serializable
class AdaBelief(RectifiedAdam):
    """`RectifiedAdam` whose second moment is that of the gradient's distance from its mean.

    With `rectify=False`, it is used from the first step on.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> tfa.optimizers.AdaBelief(0.09, rectify=False).apply([keras.ops.ones(1)], [weight])
        >>> round(float(weight.numpy()[0]), 4)
        0.9

    Reference:
        Zhuang et al. 2020, "AdaBelief Optimizer".
    """

    _SETTINGS = (*RectifiedAdam._SETTINGS, "rectify")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-14,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        rectify: bool = True,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "AdaBelief",
        **kwargs: Any,
    ) -> None:
        adam = learning_rate, beta_1, beta_2, epsilon, weight_decay, amsgrad
        super().__init__(
            *adam, sma_threshold, total_steps, warmup_proportion, min_lr, name, **kwargs
        )
        self.rectify = rectify

    def _second_moment(self, slot: keras.Variable, gradient: Any, mean: Any) -> Any:
        surprise, floor = gradient - mean, self.epsilon / (1 - self.beta_2)
        return self._move(slot, self.beta_2, surprise * surprise + floor)
