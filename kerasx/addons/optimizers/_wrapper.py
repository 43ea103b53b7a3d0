"""An optimizer around another, with a copy of each variable that follows it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from kerasx import _keras
from kerasx.addons.optimizers import _fused
from kerasx.addons.optimizers._base import AddonsOptimizer

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


class Wrapper(AddonsOptimizer):
    """An optimizer that wraps another one, and keeps a copy of each variable.

    The inner optimizer takes its whole step, with its own clipping, decay and accumulation.
    """

    _SLOT: ClassVar[str]

    def __init__(self, optimizer: Any, name: str, **kwargs: Any) -> None:
        inner = inner_from(optimizer, self)
        if others := kwargs.keys() - _CLIPPING:
            raise ValueError(f"{sorted(others)} must be given to the inner `optimizer`.")
        super().__init__(learning_rate=0.0, name=name, **kwargs)
        self.inner_optimizer = inner
        self._takes_sparse = getattr(inner, "_takes_sparse", False)

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        return _keras.own_optimizer_variables(self) + self.inner_optimizer.variables

    def finalize_variable_values(self, var_list: Any) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        self._copies = self._slots(variables, self._SLOT)
        for copy, variable in zip(self._copies, variables, strict=True):
            # One that TensorFlow is making in this trace is still empty. The first step copies it.
            if tuple((value := ops.copy(ops.convert_to_tensor(variable))).shape) == copy.shape:
                copy.assign(value)

    def _share(self, step: Any) -> Any:
        """Returns the share by which a copy moves to its variable after update `step` (from 0)."""
        raise NotImplementedError

    def _followed(self, variable: keras.Variable, copy: Any, share: Any) -> None: ...

    def _update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        step = ops.copy(ops.cast(self.iterations, "int32"))
        copies = [self._copies[self._index(each)] for each in variables]
        pairs = list(zip(variables, copies, strict=True))

        def start() -> None:
            # Keras may build an optimizer long before its first step, as `evaluate` does, and
            # the script may load other weights in between.
            for variable, copy in pairs:
                self.assign(copy, ops.where(step == 0, ops.convert_to_tensor(variable), copy.value))

        def follow() -> None:
            for variable, copy in pairs:
                own = ops.cast(share, variable.dtype)
                self._descend(copy, own, copy.value - ops.convert_to_tensor(variable))
                self._followed(variable, copy.value, own)

        _skip_unless(step == 0, start)
        self.inner_optimizer.apply(gradients, variables)
        has_updated = ops.cast(self.iterations, "int32") > step
        share = ops.where(has_updated, ops.cast(self._share(step), "float32"), 0)
        _skip_unless(share > 0, follow)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"optimizer": inner, **{n: config[n] for n in ("name", *_CLIPPING, *self._SETTINGS)}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        with keras.saving.custom_object_scope(custom_objects or {}):
            return cls(**config)


def inner_from(optimizer: Any, outer: keras.Optimizer) -> keras.Optimizer:
    """Takes an optimizer, its name or its config."""
    if isinstance(optimizer, dict) and optimizer["config"].get("decay") == 0:
        # Keras 2 wrote `decay` for each optimizer, and Keras 3 warns of it.
        settings = {name: value for name, value in optimizer["config"].items() if name != "decay"}
        optimizer = {**optimizer, "config": settings}
    inner = keras.optimizers.get(optimizer)
    is_scaled = isinstance(inner, keras.optimizers.LossScaleOptimizer)
    if inner is None or is_scaled or inner.loss_scale_factor:
        raise ValueError(
            "`optimizer` must be an optimizer without a loss scale, which goes around the "
            f"{type(outer).__name__}. Received: optimizer={optimizer!r}"
        )
    return inner


def _skip_unless(is_needed: Any, change: Callable[[], None]) -> None:
    """`change` does nothing unless it is needed. Only TensorFlow's graphs gain from a branch."""
    if _fused.IS_TENSORFLOW:
        return ops.cond(is_needed, change, lambda: None)
    change()
