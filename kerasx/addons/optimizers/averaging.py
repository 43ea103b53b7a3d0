"""Optimizers that keep an average of the weights which another optimizer visits."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._messages import check_int, check_number
from kerasx.addons.optimizers._wrapper import Wrapper
from kerasx.losses._triplet import serializable


class AveragedOptimizerWrapper(Wrapper):
    """The base of `MovingAverage` and `SWA`.

    Examples:
        >>> isinstance(tfa.optimizers.SWA("sgd"), tfa.optimizers.AveragedOptimizerWrapper)
        True
    """

    _SLOT = "average"

    def assign_average_vars(self, var_list: Sequence[keras.Variable]) -> None:
        """Gives the variables their averages. Those that aren't trained stay as they are."""
        wanted = set(map(id, var_list))
        for variable, average in self._pairs():
            if id(variable) in wanted:
                variable.assign(ops.copy(average.value))

    def swap_weights(self) -> None:
        """Exchanges the trained variables and their averages. A second call undoes it."""
        for variable, average in self._pairs():
            trained = ops.copy(ops.convert_to_tensor(variable))
            variable.assign(ops.copy(average.value))
            average.assign(trained)

    def _pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        if not self.built:
            raise ValueError(f"{self.name} has no averages yet: train, or call its `build`, first.")
        return list(zip(_keras.optimized_variables(self), self._copies, strict=True))


@serializable
class MovingAverage(AveragedOptimizerWrapper):
    """Keeps an exponential moving average of each trained variable.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = tfa.optimizers.MovingAverage(keras.optimizers.SGD(1.0), average_decay=0.75)
        >>> optimizer.apply([keras.ops.ones(1)], [weight])
        >>> optimizer.assign_average_vars([weight])
        >>> weight.numpy().tolist()
        [0.75]

    Args:
        optimizer: Any Keras optimizer, or the name of one.
        average_decay: The part of the average that each step keeps.
        num_updates: With a number `n`, the decay is at most `(1 + n) / (10 + n)`.
        start_step: Before this step, the average is the variable.
        dynamic_decay: Whether the decay has that limit with the steps since `start_step` as `n`.
        name: The optimizer's name.
        **kwargs: `clipnorm`, `clipvalue` or `global_clipnorm`, before the inner optimizer's own.
    """

    _SETTINGS = ("average_decay", "num_updates", "start_step", "dynamic_decay")

    def __init__(
        self,
        optimizer: Any,
        average_decay: float = 0.99,
        num_updates: Any = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str = "MovingAverage",
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, name, **kwargs)
        self.average_decay = check_number("average_decay", average_decay, 0, 1)
        self.num_updates = None if num_updates is None else int(ops.convert_to_numpy(num_updates))
        if self.num_updates is not None:
            self.average_decay = min(self.average_decay, _limit(self.num_updates))
        self.start_step, self.dynamic_decay = check_int("start_step", start_step, 0), dynamic_decay

    @property
    def has_shadow_copy(self) -> bool:
        return self.built

    def shadow_copy(self, model_weights: Sequence[keras.Variable]) -> None:
        """Makes the averages before the first step."""
        self.build([each for each in model_weights if each.trainable])

    def _share(self, step: Any) -> Any:
        since, decay = ops.cast(step - self.start_step, "float32"), self.average_decay
        if self.dynamic_decay:
            decay = ops.minimum(decay, _limit(since))
        return ops.where(since < 0, 1.0, 1 - decay)


@serializable
class SWA(AveragedOptimizerWrapper):
    """Keeps the mean of the weights after every `average_period` steps from `start_averaging` on.

    Until then, the average is the variable. `kerasx.callbacks.AverageWeights` averages by epochs,
    and also recomputes the statistics of batch normalization.

    Examples:
        >>> weight = keras.Variable([3.0])
        >>> optimizer = tfa.optimizers.SWA(keras.optimizers.SGD(1.0), average_period=1)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.ones(1)], [weight])
        >>> optimizer.assign_average_vars([weight])
        >>> weight.numpy().tolist()
        [1.5]

    Reference:
        Izmailov et al. 2018, "Averaging Weights Leads to Wider Optima and Better Generalization".
    """

    _SETTINGS = ("start_averaging", "average_period")

    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str = "SWA",
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, name, **kwargs)
        self.start_averaging = check_int("start_averaging", start_averaging, 0)
        self.average_period = check_int("average_period", average_period)

    def _share(self, step: Any) -> Any:
        since = ops.maximum(step - self.start_averaging, 0)
        taken = ops.cast(since // self.average_period, "float32")
        return ops.where(since % self.average_period == 0, 1 / (taken + 1), 0)


def _limit(updates: Any) -> Any:
    return (1 + updates) / (10 + updates)
