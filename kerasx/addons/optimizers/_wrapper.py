"""An optimizer around another, with a copy of each variable that follows it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from kerasx import _keras
from kerasx.addons.optimizers._base import AddonsOptimizer

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


class Wrapper(AddonsOptimizer):
    """An optimizer that wraps another one, and keeps a copy of each variable.

    The inner optimizer takes its whole step, with its own clipping, decay and accumulation.
    """

    _SLOT: ClassVar[str]

    def __init__(self, optimizer: Any, name: str, **kwargs: Any) -> None:
        inner = keras.optimizers.get(optimizer)
        is_scaled = isinstance(inner, keras.optimizers.LossScaleOptimizer)
        if inner is None or is_scaled or inner.loss_scale_factor:
            raise ValueError(
                "`optimizer` must be an optimizer without a loss scale, which goes around the "
                f"{type(self).__name__}. Received: optimizer={optimizer!r}"
            )
        if others := kwargs.keys() - _CLIPPING:
            raise ValueError(f"{sorted(others)} must be given to the inner `optimizer`.")
        super().__init__(learning_rate=0.0, name=name, **kwargs)
        self.inner_optimizer = inner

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
            copy.assign(ops.copy(variable.value))

    def _share(self, step: Any) -> Any:
        """Returns the share by which a copy moves to its variable after update `step` (from 0)."""
        raise NotImplementedError

    def _followed(self, variable: keras.Variable, copy: Any, share: Any) -> None: ...

    def _update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        step = ops.copy(ops.cast(self.iterations, "int32"))
        copies = [self._copies[self._index(each)] for each in variables]
        # Keras may build an optimizer long before its first step, as `evaluate` does, and the
        # script may load other weights in between.
        is_first = step == 0
        starts = [
            ops.where(is_first, v.value, c.value) for v, c in zip(variables, copies, strict=True)
        ]
        self.inner_optimizer.apply(gradients, variables)
        has_updated = ops.cast(self.iterations, "int32") > step
        share = ops.where(has_updated, ops.cast(self._share(step), "float32"), 0)
        for variable, copy, start in zip(variables, copies, starts, strict=True):
            own = ops.cast(share, variable.dtype)
            moved = start * (1 - own) + variable.value * own
            self.assign(copy, moved)
            self._followed(variable, moved, own)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"optimizer": inner, **{n: config[n] for n in ("name", *_CLIPPING, *self._SETTINGS)}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = config["optimizer"]
        if isinstance(inner, dict) and inner["config"].get("decay") == 0:
            # Keras 2 wrote `decay` for each optimizer, and Keras 3 warns of it.
            settings = {name: value for name, value in inner["config"].items() if name != "decay"}
            inner = {**inner, "config": settings}
        inner = (
            keras.optimizers.deserialize(inner, custom_objects)
            if isinstance(inner, dict)
            else inner
        )
        return cls(**{**config, "optimizer": inner})
