"""An optimizer for each part of a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx.addons.optimizers._base import AddonsOptimizer
from kerasx.addons.optimizers._names import names_of
from kerasx.addons.optimizers._wrapper import inner_from
from kerasx.losses._triplet import serializable


@dataclasses.dataclass
class _Part:
    """The variables of one optimizer. Keras doesn't look into this, and would save the layers.

    Attributes:
        layers: They are asked for their variables only at the build, when they have some.
        names: A loaded optimizer has no layers, but its variables' names.
        flags: Automatic names change on loading, so this marks them among the trained variables.
    """

    layers: list[keras.Layer] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)
    flags: list[bool] | None = None
    found: list[Any] = dataclasses.field(default_factory=list)

    def among(self, variables: Sequence[Any]) -> list[Any]:
        if self.flags and len(self.flags) == len(variables):
            self.found = [n for n, flag in zip(variables, self.flags, strict=True) if flag]
        self.flags = None
        own = {id(each) for layer in self.layers for each in layer.weights}
        own |= set(map(id, self.found))
        names = set(self.names) - {name for each in self.found for name in names_of(each)}
        return [each for each in variables if id(each) in own or names & set(names_of(each))]

    @property
    def all_names(self) -> list[str]:
        return self.names + [names_of(each)[0] for layer in self.layers for each in layer.weights]


@serializable
class MultiOptimizer(AddonsOptimizer):
    """Trains each part of a model with an optimizer of its own. The other parts aren't trained.

    `kerasx.scale_rates` gives layers rates of their own within one optimizer.

    Examples:
        >>> body, head = keras.layers.Dense(3), keras.layers.Dense(1)
        >>> pairs = [(keras.optimizers.Adam(1e-4), body), (keras.optimizers.SGD(0.1), head)]
        >>> network = keras.Sequential([body, head])
        >>> network.compile(tfa.optimizers.MultiOptimizer(pairs), "mse")
        >>> network.fit(x, y, verbose=0).epoch
        [0]

    Args:
        optimizers_and_layers: Pairs of an optimizer and a layer, a model or a list of those.
        optimizer_specs: In place of the pairs, dicts with an `optimizer` and its `weights`' names.
        name: The optimizer's name.
    """

    def __init__(
        self,
        optimizers_and_layers: Sequence[tuple[Any, Any]] | None = None,
        optimizer_specs: Sequence[dict[str, Any]] | None = None,
        name: str = "MultiOptimizer",
    ) -> None:
        if (optimizers_and_layers is None) == (optimizer_specs is None):
            raise RuntimeError("Give one of `optimizers_and_layers` and `optimizer_specs`.")
        super().__init__(learning_rate=0.0, name=name)
        parts: dict[keras.Optimizer, _Part] = {}
        for optimizer, layers in optimizers_and_layers or ():
            listed = list(layers) if isinstance(layers, list | tuple) else [layers]
            if not all(isinstance(each, keras.Layer) for each in listed):
                raise TypeError(
                    "`optimizers_and_layers` must pair each optimizer with a layer, a model or a "
                    f"list of those. Received: {layers!r}"
                )
            parts.setdefault(inner_from(optimizer, self), _Part()).layers += listed
        for spec in optimizer_specs or ():
            part = _Part(names=list(spec["weights"]), flags=spec.get("flags"))
            parts[inner_from(spec["optimizer"], self)] = part
        self.optimizers, self._parts = list(parts), tuple(parts.values())

    @property
    def optimizer_specs(self) -> list[dict[str, Any]]:
        return [{"optimizer": n, "weights": part.all_names} for n, part in self._with_parts()]

    @property
    def variables(self) -> list[keras.Variable]:
        inner = [variable for each in self.optimizers for variable in each.variables]
        return _keras.own_optimizer_variables(self) + inner

    @property
    def learning_rate(self) -> Any:
        raise AttributeError("Each of the `optimizers` has a `learning_rate` of its own.")

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise AttributeError("Set the `learning_rate` of each of the `optimizers`.")

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        variables = list(trainable_variables or _keras.optimized_variables(self))
        self.build(variables)
        pairs = [each for each in zip(grads, variables, strict=True) if each[0] is not None]
        for optimizer in self.optimizers:
            own = set(map(id, _keras.optimized_variables(optimizer)))
            if chosen := [each for each in pairs if id(self._own(each[1])) in own]:
                optimizer.apply(*map(list, zip(*chosen, strict=True)))
        self.iterations.assign_add(1)

    def finalize_variable_values(self, var_list: Any) -> None:
        for each in self.optimizers:
            if each.built:
                each.finalize_variable_values(_keras.optimized_variables(each))

    def get_config(self) -> dict[str, Any]:
        specs = self.optimizer_specs
        for spec, flags in zip(specs, self._flags(), strict=True):
            spec.update(optimizer=keras.optimizers.serialize(spec["optimizer"]), flags=flags)
        return {"optimizer_specs": specs, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "MultiOptimizer":
        with keras.saving.custom_object_scope(custom_objects or {}):
            return cls(optimizer_specs=config["optimizer_specs"], name=config["name"])

    def _make_slots(self, variables: Sequence[keras.Variable]) -> None:
        for optimizer, part in self._with_parts():
            if (own := part.among(variables)) and not optimizer.built:
                optimizer.build(own)

    def _with_parts(self) -> list[tuple[keras.Optimizer, _Part]]:
        return list(zip(self.optimizers, self._parts, strict=True))

    def _kerasx_settings(self) -> dict[str, Any]:
        """Names may be automatic, so the parts are told by their places among the variables."""
        places = [" ".join(map(str, np.flatnonzero(each))) for each in self._flags()]
        return {"optimizers": list(self.optimizers), "variables": places}

    def _flags(self) -> list[list[bool]]:
        owned = (set(map(id, _keras.optimized_variables(each))) for each in self.optimizers)
        return [[id(each) in own for each in _keras.optimized_variables(self)] for own in owned]
