"""The optimizers of a `StepModel`: which there are, their loss scaling, and their variables."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model import _optimizers, _places
from kerasx._model._named_optimizers import NamedOptimizers, members_of
from kerasx.models._step import OptimizerName


def get_optimizer(optimizer: Any) -> keras.Optimizer | None:
    if not isinstance(optimizer, Mapping) or "class_name" in optimizer:
        return keras.optimizers.get(optimizer)
    members = {name: keras.optimizers.get(each) for name, each in optimizer.items()}
    are_distinct = len(set(map(id, filter(None, members.values())))) == len(members)
    if not (members and are_distinct and all(name and isinstance(name, str) for name in members)):
        raise ValueError(
            "A dict as `optimizer` must map names to optimizers, a different one for each name. "
            f"Received: optimizer={optimizer!r}"
        )
    return NamedOptimizers(members)


def compile_again(model: keras.Model, arguments: dict[str, Any]) -> bool:
    """Compiles a loaded model, and returns whether its `compile` takes the saved arguments."""
    try:
        inspect.signature(model.compile).bind(**arguments)
    except TypeError:
        warn(
            f"{type(model).__name__} was not compiled on loading, as its `compile` has other "
            "arguments. Override `get_compile_config` and `compile_from_config` too."
        )
        return False
    model.compile(**arguments)
    return True


def with_loss_scaling(model: keras.Model, optimizer: Any) -> Any:
    """Keras looks only at the model's own policy, and only at one optimizer."""
    layers = _places.layer_places(model).values()
    if not any(each.compute_dtype == "float16" != each.variable_dtype for each in layers):
        return optimizer
    scaler = keras.optimizers.LossScaleOptimizer
    members = members_of(optimizer)
    if all(isinstance(each, scaler) for each in members.values()):
        return optimizer
    scaled = {
        name: each if isinstance(each, scaler) else scaler(each, name="loss_scale_optimizer")
        for name, each in members.items()
    }
    return scaled[None] if None in scaled else NamedOptimizers(scaled)  # type: ignore[arg-type]


def pick(model: keras.Model, optimizer: Any) -> tuple[OptimizerName, keras.Optimizer]:
    """Finds a compiled optimizer by its name, or by itself."""
    members = members_of(getattr(model, "optimizer", None))
    for name, member in members.items():
        inner = getattr(member, "inner_optimizer", member)
        is_only = optimizer is None and len(members) == 1
        if is_only or optimizer is member or optimizer is inner or (name and optimizer == name):
            return name, member
    if not members:
        raise ValueError("The model must be compiled with an optimizer.")
    choices = "None, as the model has one" if None in members else f"one of {list(members)}"
    raise ValueError(f"`optimizer` must be {choices}. Received: optimizer={optimizer!r}")


def build_optimizers(
    model: keras.Model, targets: Mapping[OptimizerName, Sequence[keras.Variable]]
) -> None:
    """Builds each optimizer for the variables that the step updates with it."""
    for name, optimizer in members_of(model.optimizer).items():
        if name not in targets:
            raise ValueError(
                f"`train_step` never uses the optimizer {name!r}. Pass that name as `optimizer`."
                if name
                else "`train_step` updates nothing: it must call `minimize` or `apply_gradients`."
            )
        wanted = set(map(id, targets[name]))
        variables = [each for each in model.trainable_variables if id(each) in wanted]
        if strangers := wanted - set(map(id, variables)):
            paths = [each.path for each in targets[name] if id(each) in strangers]
            raise ValueError(f"`variables` must be trainable parts of the model. Received: {paths}")
        _optimizers.build(model, optimizer, variables)
        if name is None and len(variables) < len(model.trainable_variables):
            _average_own_variables(optimizer)


def _average_own_variables(optimizer: keras.Optimizer) -> None:
    """`fit` ends by handing it all the trainable weights, to be paired with its averages."""

    def finalize(_: Any) -> None:
        type(optimizer).finalize_variable_values(optimizer, _keras.optimized_variables(optimizer))

    if "finalize_variable_values" not in vars(optimizer):
        _keras.shadow(optimizer, "finalize_variable_values", finalize)
