"""Keras's Adam and SGD, with a weight decay that the learning rate doesn't scale."""

from typing import Any

import keras

from kerasx.addons.optimizers._decaying import DecayingOptimizer
from kerasx.losses._triplet import serializable

# On PyTorch, Keras substitutes subclasses that update all the variables in a few calls.
_Adam: Any = type(keras.optimizers.Adam.__new__(keras.optimizers.Adam))
_SGD: Any = type(keras.optimizers.SGD.__new__(keras.optimizers.SGD))


class _Decoupled(DecayingOptimizer):
    def _begin_update(self, variables: list[keras.Variable], rate: Any) -> Any:
        self._shrink(variables, self._current_decay())
        return rate


@serializable
class AdamW(_Decoupled, _Adam):
    """Adam, before each step of which a variable loses `weight_decay` of itself.

    Keras's own `AdamW` multiplies the decay by the learning rate. This one doesn't, so a schedule
    for the rate usually wants one for the decay too.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> tfa.optimizers.AdamW(weight_decay=0.25).apply([keras.ops.zeros(1)], [weight])
        >>> weight.numpy().tolist()
        [0.75]

    Args:
        weight_decay: A number, a variable, a schedule, or a function of no arguments. On JAX such
            a function sees changes only in the optimizer's own variables, such as `iterations`.
        learning_rate: As in Keras's `Adam`.
        beta_1: As in Keras's `Adam`.
        beta_2: As in Keras's `Adam`.
        epsilon: As in Keras's `Adam`.
        amsgrad: As in Keras's `Adam`.
        name: The optimizer's name.
        **kwargs: `exclude_from_weight_decay`, regexes that are searched for in the variables'
            paths; Keras 2's `lr` and `decay`; and those of any Keras optimizer, such as `clipnorm`.

    Reference:
        Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".
    """

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "AdamW",
        **kwargs: Any,
    ) -> None:
        adam: dict[str, Any] = {
            "beta_1": beta_1,
            "beta_2": beta_2,
            "epsilon": epsilon,
            "amsgrad": amsgrad,
        }
        super().__init__(learning_rate, weight_decay, name=name, **adam, **kwargs)


@serializable
class SGDW(_Decoupled, _SGD):
    """SGD with the weight decay, and the further arguments, of `AdamW`.

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> tfa.optimizers.SGDW(0.25, learning_rate=0.5).apply([keras.ops.ones(1)], [weight])
        >>> weight.numpy().tolist()
        [0.25]
    """

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        momentum: float = 0.0,
        nesterov: bool = False,
        name: str = "SGDW",
        **kwargs: Any,
    ) -> None:
        sgd: dict[str, Any] = {"momentum": float(momentum), "nesterov": nesterov}
        super().__init__(learning_rate, weight_decay, name=name, **sgd, **kwargs)
