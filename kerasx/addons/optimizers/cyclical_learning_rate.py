"""Learning rates that rise and fall in turn."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx._messages import check_choice, check_number, check_positive
from kerasx.losses._triplet import serializable


@serializable
class CyclicalLearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that rises for `step_size` steps, and falls for as many, again and again.

    Examples:
        >>> rate = tfa.optimizers.CyclicalLearningRate(1.0, 3.0, 2, scale_fn=lambda n: 1 / n)
        >>> [float(rate(step)) for step in range(7)]
        [1.0, 2.0, 3.0, 2.0, 1.0, 1.5, 2.0]

    Args:
        initial_learning_rate: The lowest rate.
        maximal_learning_rate: The highest, before `scale_fn`.
        step_size: Half a cycle's steps.
        scale_fn: Gives a factor on the height. Its argument is a float tensor of the backend.
        scale_mode: Whether that is the `"cycle"`, from 1, or the number of `"iterations"`.
        name: The schedule's name.

    Reference:
        Smith 2017, "Cyclical Learning Rates for Training Neural Networks".
    """

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_fn: Callable[[Any], Any],
        scale_mode: str = "cycle",
        name: str = "CyclicalLearningRate",
    ) -> None:
        super().__init__()
        check_choice("scale_mode", scale_mode, ("cycle", "iterations"))
        if not callable(scale_fn):
            raise ValueError(f"`scale_fn` must be a function. Received: scale_fn={scale_fn!r}")
        self.initial_learning_rate = check_number("initial_learning_rate", initial_learning_rate, 0)
        self.maximal_learning_rate = check_number("maximal_learning_rate", maximal_learning_rate, 0)
        self.step_size = check_positive("step_size", step_size)
        self.scale_fn, self.scale_mode, self.name = scale_fn, scale_mode, name

    def __call__(self, step: Any) -> Any:
        step = ops.cast(ops.convert_to_tensor(step), keras.backend.floatx())
        cycle = ops.floor(step / (2 * self.step_size)) + 1
        height = 1 - ops.abs(step / self.step_size - (2 * cycle - 1))
        span = self.maximal_learning_rate - self.initial_learning_rate
        scale = self.scale_fn(cycle if self.scale_mode == "cycle" else step)
        return self.initial_learning_rate + span * height * scale

    def get_config(self) -> dict[str, Any]:
        arguments = inspect.signature(type(self)).parameters
        return keras.saving.serialize_keras_object({n: getattr(self, n) for n in arguments})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CyclicalLearningRate":
        return cls(**keras.saving.deserialize_keras_object(config))


@serializable
class TriangularCyclicalLearningRate(CyclicalLearningRate):
    """A cyclical rate whose cycles are all alike.

    Examples:
        >>> float(tfa.optimizers.TriangularCyclicalLearningRate(1.0, 3.0, step_size=2)(6))
        3.0
    """

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "cycle",
        name: str = "TriangularCyclicalLearningRate",
    ) -> None:
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, lambda _: 1.0, scale_mode, name)


@serializable
class Triangular2CyclicalLearningRate(CyclicalLearningRate):
    """A cyclical rate in which each cycle is half as high as the one before.

    Examples:
        >>> float(tfa.optimizers.Triangular2CyclicalLearningRate(1.0, 3.0, step_size=2)(6))
        2.0
    """

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "cycle",
        name: str = "Triangular2CyclicalLearningRate",
    ) -> None:
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, lambda n: 0.5 ** (n - 1), scale_mode, name)


@serializable
class ExponentialCyclicalLearningRate(CyclicalLearningRate):
    """A cyclical rate whose height is multiplied by `gamma` at each step.

    Examples:
        >>> float(tfa.optimizers.ExponentialCyclicalLearningRate(1.0, 3.0, 2, gamma=0.5)(2))
        1.5
    """

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "iterations",
        gamma: float = 1.0,
        name: str = "ExponentialCyclicalLearningRate",
    ) -> None:
        rates = initial_learning_rate, maximal_learning_rate
        super().__init__(*rates, step_size, lambda n: gamma**n, scale_mode, name)
        self.gamma = check_positive("gamma", gamma)
