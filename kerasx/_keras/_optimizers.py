"""An optimizer's variables, and its build."""

import keras

from kerasx._keras._checks import assign, checked

ALL_SLOTS = "_variables"  # The list in which an optimizer has all its variables.


@checked
def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer  # In some releases, only that lists them.
    return list(optimizer._trainable_variables)


@checked
def own_optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._variables)


@checked
def settable_learning_rate(optimizer: keras.Optimizer) -> keras.Variable | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", ()))


@checked
def unbuild_optimizer(optimizer: keras.Optimizer) -> None:
    """Drops all that `build` made, so that it can be built for other variables."""
    for inner in inner_optimizers(optimizer):
        unbuild_optimizer(inner)
    for variable in own_optimizer_variables(optimizer):
        if variable is not optimizer._iterations and variable is not optimizer._learning_rate:
            optimizer._untrack_variable(variable)
    assign(optimizer, "_trainable_variables_indices", {})
    vars(optimizer)["_trainable_variables"] = []
    optimizer.built = False
