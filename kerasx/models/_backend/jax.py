"""Stateful steps on JAX: assignments go to a `StatelessScope`, whose values the step returns."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from kerasx import _keras

Step = Callable[[Any], dict[str, Any]]
State = tuple[list[Any], ...]


def native_step(
    model: keras.Model, step: Step, training: bool
) -> Callable[[State, Any], tuple[dict[str, Any], State]]:
    def stateless_step(state: State, data: Any) -> tuple[dict[str, Any], State]:
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if training else []
        groups += [model.metrics_variables]
        pairs = [
            pair for both in zip(groups, state, strict=True) for pair in zip(*both, strict=True)
        ]
        with keras.StatelessScope(pairs) as scope:
            logs = step(data)
        if set(_keras.scope_values(scope)) - {id(variable) for variable, _ in pairs}:
            raise ValueError(
                "The step assigns to a variable or updates a metric that is no part of the model, "
                "and on JAX that would be lost. Make it an attribute of the model."
            )
        return logs, tuple([scope.get_current_value(each) for each in group] for group in groups)

    return stateless_step


def rehearse(model: keras.Model, step: Step, batch: Any) -> None:
    with keras.StatelessScope():
        if model.jit_compile and not model.run_eagerly:
            jax.eval_shape(step, batch)
        else:
            step(batch)


def differentiate(
    objective: Callable[[], tuple[Any, Any]], variables: Sequence[keras.Variable]
) -> tuple[list[Any], Any]:
    outer = _keras.scope_values(_keras.current_scope())

    is_connected: list[bool] = []

    def function(values: list[Any]) -> tuple[Any, Any]:
        start = {**outer, **dict(zip(map(id, variables), values, strict=True))}
        with keras.StatelessScope() as scope:
            _keras.scope_values(scope).update(start)
            loss, aux = objective()
        # JAX would give zeros. A loss that depends on the values is a tracer of their kind.
        is_connected.append(type(loss) is type(values[0]))
        ended = _keras.scope_values(scope)
        assigned = {key: value for key, value in ended.items() if value is not start.get(key)}
        # A mask is an attribute of a tensor, and wouldn't come out with it.
        masks = [_keras.get_mask(leaf) for leaf in jax.tree.leaves(aux)]
        return loss, (aux, masks, assigned)

    values = [variable.value for variable in variables]
    gradients, (aux, masks, assigned) = jax.grad(function, has_aux=True)(values)
    outer.update(assigned)
    for leaf, mask in zip(jax.tree.leaves(aux), masks, strict=True):
        if mask is not None:
            _keras.set_mask(leaf, mask)
    return gradients if all(is_connected) else [None] * len(variables), aux


def apply(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    given = dict(zip(map(id, variables), gradients, strict=True))
    targets, state = _keras.optimized_variables(optimizer), optimizer.variables
    with warnings.catch_warnings():
        # The optimizer's other variables are for another call in the step.
        warnings.filterwarnings("ignore", "Gradients do not exist")
        # Not `apply`, whose branches for loss scaling can't assign within a trace.
        new_values, new_state = optimizer.stateless_apply(
            [variable.value for variable in state],
            [given.get(id(variable)) for variable in targets],
            [variable.value for variable in targets],
        )
    for variable, value in zip([*targets, *state], [*new_values, *new_state], strict=True):
        variable.assign(value)


def replicas() -> int:
    return 1  # A step sees the global batch, however it is sharded.


def replica() -> Any:
    return 0


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    return gradients


def dense(gradient: Any) -> Any:
    return gradient
