"""Keras's optimizers, with a weight decay that the learning rate doesn't scale."""

import functools
from collections.abc import Iterable
from typing import Any

import keras

from kerasx.addons.optimizers import _fused
from kerasx.addons.optimizers._decaying import DecayingOptimizer
from kerasx.addons.optimizers._names import Patterns
from kerasx.losses._triplet import serializable


class DecoupledWeightDecayExtension(DecayingOptimizer):
    """Gives the decay of `AdamW` to the Keras optimizer that follows it among a class's bases.

    Examples:
        >>> class NadamW(tfa.optimizers.DecoupledWeightDecayExtension, keras.optimizers.Nadam): ...
        >>> float(NadamW(0.25, learning_rate=0.5).weight_decay.numpy())
        0.25
    """

    _only_decayed: frozenset[int] = frozenset()

    def __init__(
        self, weight_decay: Any, exclude_from_weight_decay: Patterns = None, **kwargs: Any
    ) -> None:
        rate = kwargs.pop("learning_rate", None)
        super().__init__(rate, weight_decay, exclude_from_weight_decay, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], name: str | None = None, decay_var_list: Any = None
    ) -> Any:
        """With `decay_var_list`, this step decays those variables and no others."""
        self._only_decayed = frozenset(map(id, decay_var_list or ()))
        try:
            return super().apply_gradients(grads_and_vars)
        finally:
            self._only_decayed = frozenset()

    def _is_decayed(self, variable: keras.Variable) -> bool:
        only = self._only_decayed
        return id(variable) in only if only else super()._is_decayed(variable)

    def _begin_update(self, variables: list[keras.Variable], rate: Any) -> Any:
        self._shrink(variables, self._current_decay())
        return rate


@functools.cache
def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """Returns a subclass of a Keras optimizer that takes `weight_decay` first, as `AdamW` does.

    To load a model with it, give `load_model` the subclass as `OptimizerWithDecoupledWeightDecay`
    in `custom_objects`.

    Examples:
        >>> RMSpropW = tfa.optimizers.extend_with_decoupled_weight_decay(keras.optimizers.RMSprop)
        >>> weight = keras.Variable([1.0])
        >>> RMSpropW(weight_decay=0.25).apply([keras.ops.zeros(1)], [weight])
        >>> weight.numpy().tolist()
        [0.75]
    """
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, keras.Optimizer)):
        raise TypeError(
            "`base_optimizer` must be the class of a Keras optimizer. "
            f"Received: base_optimizer={base_optimizer!r}"
        )
    bases = DecoupledWeightDecayExtension, _fused.fastest(base_optimizer)
    return type("OptimizerWithDecoupledWeightDecay", bases, {"__module__": __name__})


@serializable
class AdamW(DecoupledWeightDecayExtension, _fused.Adam):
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
            names; Keras 2's `lr` and `decay`; and those of any Keras optimizer, such as `clipnorm`.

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
        super().__init__(weight_decay, learning_rate=learning_rate, name=name, **adam, **kwargs)


@serializable
class SGDW(DecoupledWeightDecayExtension, _fused.SGD):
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
        super().__init__(weight_decay, learning_rate=learning_rate, name=name, **sgd, **kwargs)
