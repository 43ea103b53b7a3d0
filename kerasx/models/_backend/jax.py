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
    loss, pull, is_connected, aux = _for_variables(objective, variables)
    return pull(jax.numpy.ones_like(loss))[0] if is_connected else [None] * len(variables), aux


def linearize(
    objectives: Callable[[], tuple[list[Any], Any]], variables: Sequence[keras.Variable]
) -> tuple[Callable[[range], list[Any]], int, Any]:
    losses, pull, is_connected, aux = _for_variables(objectives, variables)

    def stacks_of(numbers: range) -> list[Any]:
        if not is_connected:
            return [None] * len(variables)
        # With `vmap` in place of this loop, XLA couldn't drop the heads of the other losses.
        by_loss = [
            pull([jax.numpy.full_like(loss, n == number) for n, loss in enumerate(losses)])[0]
            for number in numbers
        ]
        return [jax.numpy.stack([n.ravel() for n in each]) for each in zip(*by_loss, strict=True)]

    return stacks_of, len(losses), aux


def pull_back(
    model: keras.Model, function: Callable[[list[Any]], tuple[Any, Any]], inputs: list[Any]
) -> tuple[Callable[[Any], list[Any]], Any]:
    total, pull, aux, assigned = _stateless_vjp(function, inputs, [])
    if _keras.current_scope() is None:
        for variable in model.variables:
            if id(variable) in assigned:
                variable.assign(assigned[id(variable)])
    return lambda factor: pull(jax.numpy.full_like(total, factor))[0], aux


def can_branch() -> bool:
    return True


def _for_variables(
    objective: Callable[[], tuple[Any, Any]], variables: Sequence[keras.Variable]
) -> tuple[Any, Any, bool, Any]:
    is_connected: list[bool] = []

    def function(values: list[Any]) -> tuple[Any, Any]:
        losses, aux = objective()
        # JAX gives zeros for a loss that doesn't depend on the values. One that does is a tracer of
        # their kind.
        is_connected.extend(type(each) is type(values[0]) for each in jax.tree.leaves(losses))
        return losses, aux

    losses, pull, aux, _ = _stateless_vjp(function, [each.value for each in variables], variables)
    return losses, pull, any(is_connected), aux


def _stateless_vjp(
    function: Callable[[list[Any]], tuple[Any, Any]],
    values: list[Any],
    variables: Sequence[keras.Variable],
) -> tuple[Any, Any, Any, dict[int, Any]]:
    """`jax.vjp` for a function that assigns. Any `variables` have the `values` meanwhile."""
    outer = _keras.scope_values(scope) if (scope := _keras.current_scope()) else {}

    def stateless(values: list[Any]) -> tuple[Any, Any]:
        start = {**outer, **dict(zip(map(id, variables), values, strict=False))}
        with keras.StatelessScope() as scope:
            _keras.scope_values(scope).update(start)
            result, aux = function(values)
        ended = _keras.scope_values(scope)
        assigned = {key: value for key, value in ended.items() if value is not start.get(key)}
        # A mask is an attribute of a tensor, and wouldn't come out with it.
        masks = [_keras.get_mask(leaf) for leaf in jax.tree.leaves(aux)]
        return result, (aux, masks, assigned)

    result, pull, (aux, masks, assigned) = jax.vjp(stateless, values, has_aux=True)
    outer.update(assigned)
    for leaf, mask in zip(jax.tree.leaves(aux), masks, strict=True):
        if mask is not None:
            _keras.set_mask(leaf, mask)
    return result, pull, aux, assigned


def apply(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    given = dict(zip(map(id, variables), gradients, strict=True))
    targets, state = _keras.optimized_variables(optimizer), optimizer.variables
    with warnings.catch_warnings():
        # The optimizer's other variables are for another call in the step.
        warnings.filterwarnings("ignore", "Gradients do not exist")
        # `apply` won't do, as its branches for loss scaling can't assign within a trace.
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
