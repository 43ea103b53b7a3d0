"""An optimizer's variables, and its build."""

from typing import Any

import keras

from kerasx._keras._checks import assign, checked, require


@checked
def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # In some releases, only the inner optimizer lists the variables.
        optimizer = optimizer.inner_optimizer
    return list(optimizer._trainable_variables)


@checked
def own_optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._variables)


@checked
def track_optimizer_variable(optimizer: keras.Optimizer, variable: keras.Variable) -> None:
    optimizer._track_variable(variable)


@checked
def settable_learning_rate(optimizer: keras.Optimizer) -> keras.Variable | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


@checked
def given_learning_rate(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function, where `learning_rate` has its current value."""
    return optimizer._learning_rate


@checked
def use_as_learning_rate(optimizer: keras.Optimizer, variable: Any) -> None:
    """Keras takes no variable as the argument, but works with any in this place."""
    require(optimizer, "_learning_rate")
    optimizer._learning_rate = variable


@checked
def is_spared_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether `exclude_from_weight_decay` has named it. Keras's own test needs a build."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    is_listed = optimizer._var_key(variable) in getattr(optimizer, "_exclude_from_weight_decay", ())
    return is_listed or bool(pattern and pattern.search(variable.name))


def slots_by_kind(optimizer: keras.Optimizer) -> dict[str, list[keras.Variable | None]]:
    """Returns the optimizer's slots, by the name of the attribute that holds them.

    Keras keeps each kind of slot in a list that runs parallel to the optimized variables.
    """
    count, others = len(optimized_variables(optimizer)), ("_variables", "_trainable_variables")
    return {
        name: slots
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list) and len(slots) == count and name not in others
        if all(isinstance(each, keras.Variable | None) for each in slots)
    }


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", ()))


@checked
def unbuild_optimizer(optimizer: keras.Optimizer) -> None:
    """Drops all that `build` made, so that it can be built for other variables."""
    for inner in inner_optimizers(optimizer):
        unbuild_optimizer(inner)
    settings = optimizer._iterations, optimizer._learning_rate, optimizer.weight_decay
    for variable in own_optimizer_variables(optimizer):
        if not any(variable is each for each in settings):
            optimizer._untrack_variable(variable)
    assign(optimizer, "_trainable_variables_indices", {})
    vars(optimizer)["_trainable_variables"] = []
    optimizer.built = False
