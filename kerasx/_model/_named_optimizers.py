"""What a dict of optimizers becomes in `StepModel.compile`."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasx import _keras


@keras.saving.register_keras_serializable("kerasx")
class NamedOptimizers(keras.Optimizer):
    """Several optimizers, each applied on its own and with a loss scale of its own.

    A `MultiOptimizer` won't do: it needs all gradients at once, under one scale.
    """

    def __init__(self, members: Mapping[str, keras.Optimizer], name: str = "optimizers") -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.members = dict(sorted(members.items()))
        for key, member in self.members.items():
            if len(found := leaves(member)) == 1:
                found[0].name = key  # Keras's callbacks log `learning_rate_<name>`.
        self.built = True  # The model builds each member.

    def __getitem__(self, name: str) -> keras.Optimizer:
        return self.members[name]

    @property
    def names(self) -> list[str]:
        return list(self.members)

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        """The inner optimizers, in which Keras's callbacks look for rates and averages."""
        return leaves(self)

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for member in self.members.values() for variable in member.variables]

    @property
    def iterations(self) -> Any:
        return next(iter(self.members.values())).iterations

    @property
    def learning_rate(self) -> Any:
        raise AttributeError(f"Use `optimizer[name].learning_rate`, with one of {self.names}.")

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise AttributeError(f"Set `optimizer[name].learning_rate`, with one of {self.names}.")

    def finalize_variable_values(self, var_list: Any) -> None:
        for member in self.members.values():
            if member.built:
                member.finalize_variable_values(_keras.optimized_variables(member))

    # Keras's saving goes on to the members by itself.

    def save_own_variables(self, store: Any) -> None: ...

    def load_own_variables(self, store: Any) -> None: ...

    def get_config(self) -> dict[str, Any]:
        members = {name: keras.optimizers.serialize(each) for name, each in self.members.items()}
        return {"members": list(members.items()), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "NamedOptimizers":
        members = keras.saving.deserialize_keras_object(config["members"], custom_objects)
        return cls(dict(members), config["name"])


def members_of(optimizer: keras.Optimizer | None) -> dict[str | None, keras.Optimizer]:
    """A compiled optimizer's parts that are applied on their own. A single one has no name."""
    if isinstance(optimizer, NamedOptimizers):
        return {**optimizer.members}  # type: ignore[dict-item]
    return {} if optimizer is None else {None: optimizer}


def leaves(optimizer: keras.Optimizer | None) -> list[keras.Optimizer]:
    """The optimizers that do the updates, inside any that scale the loss or share out the work."""
    found = []
    for member in members_of(optimizer).values():
        inner = _keras.inner_optimizers(member)
        found += [leaf for each in inner for leaf in leaves(each)] if inner else [member]
    return found
