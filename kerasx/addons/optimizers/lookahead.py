"""Slow weights, to which an optimizer's fast ones are pulled back."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_int, check_positive
from kerasx.addons.optimizers._wrapper import Wrapper
from kerasx.losses._triplet import serializable


@serializable
class Lookahead(Wrapper):
    """After every `sync_period` steps of an optimizer, keeps `slow_step_size` of their way.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = tfa.optimizers.Lookahead(keras.optimizers.SGD(1.0), sync_period=1)
        >>> optimizer.apply([keras.ops.ones(1)], [weight])
        >>> weight.numpy().tolist()
        [0.5]

    Args:
        optimizer: Any Keras optimizer, or the name of one.
        sync_period: The number of steps that it looks ahead.
        slow_step_size: The part of their way that is kept.
        name: The optimizer's name.
        **kwargs: `clipnorm`, `clipvalue` or `global_clipnorm`, before the inner optimizer's own.

    Reference:
        Zhang et al. 2019, "Lookahead Optimizer: k steps forward, 1 step back".
    """

    _SETTINGS = ("sync_period", "slow_step_size")
    _SLOT = "slow"

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str = "Lookahead",
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, name, **kwargs)
        self.sync_period = check_int("sync_period", sync_period)
        self.slow_step_size = check_positive("slow_step_size", slow_step_size)

    def _share(self, step: Any) -> Any:
        return ops.where((step + 1) % self.sync_period == 0, self.slow_step_size, 0.0)

    def _followed(self, variable: keras.Variable, copy: Any, share: Any) -> None:
        self.assign(variable, ops.where(share > 0, copy, ops.convert_to_tensor(variable)))
