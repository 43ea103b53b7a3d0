from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from kerasx._model import _generators, _processes

Step = Callable[[Any], dict[str, Any]]


def native_step(model: keras.Model, step: Step, training: bool) -> Step:
    if replicas() == 1:
        return step
    # Keras sums the metrics over the processes, so that callbacks decide alike in all.
    return lambda data: {**step(data), **model.get_metrics_result()}


def rehearse(model: keras.Model, step: Step, batch: Any) -> None:
    # Dropout draws from the global generator, and wrapped modules keep their own statistics.
    generators = _generators.capture_torch()
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with keras.StatelessScope():
            step(batch)
    finally:
        _generators.restore_torch(generators)
        for buffer, value in buffers:
            buffer.copy_(value)


def differentiate(
    objective: Callable[[], tuple[Any, Any]], variables: Sequence[keras.Variable]
) -> tuple[list[Any], Any]:
    loss, aux = objective()
    if not loss.requires_grad:
        return [None] * len(variables), aux
    values = [variable.value for variable in variables]
    return list(torch.autograd.grad(loss, values, allow_unused=True)), aux


def linearize(
    objectives: Callable[[], tuple[list[Any], Any]], variables: Sequence[keras.Variable]
) -> tuple[Callable[[range], list[Any]], int, Any]:
    losses, aux = objectives()
    values = [variable.value for variable in variables]

    def gradients_of(loss: Any) -> Sequence[Any]:
        if not loss.requires_grad:
            return [None] * len(values)
        return torch.autograd.grad(loss, values, retain_graph=True, allow_unused=True)

    def stacks_of(numbers: range) -> list[Any]:
        by_loss = [gradients_of(losses[number]) for number in numbers]
        return [_stacked(gradients) for gradients in zip(*by_loss, strict=True)]

    return stacks_of, len(losses), aux


def _stacked(gradients: Sequence[Any]) -> Any:
    if (some := next((each for each in gradients if each is not None), None)) is None:
        return None
    filled = [torch.zeros_like(some) if each is None else each for each in gradients]
    return torch.stack(filled).reshape(len(filled), -1)


def pull_back(
    model: keras.Model, function: Callable[[list[Any]], tuple[Any, Any]], inputs: list[Any]
) -> tuple[Callable[[Any], list[Any]], Any]:
    is_traced = torch.is_grad_enabled()
    with torch.enable_grad():
        # The inputs are copied, so that one that `function` also closes over is a constant there.
        inputs = [each.clone().requires_grad_() for each in inputs]
        # A function that works in place must not change the tensors that are differentiated for.
        total, aux = function([each.clone() for each in inputs])

    def gradients_times(factor: Any) -> list[Any]:
        if not total.requires_grad:
            return [torch.zeros_like(each) for each in inputs]
        seed = torch.ones_like(total) * factor
        keeping = {"retain_graph": True, "create_graph": is_traced, "materialize_grads": True}
        return list(torch.autograd.grad(total, inputs, seed, **keeping))

    return gradients_times, aux


def can_branch() -> bool:
    return True


def apply(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    with torch.no_grad():
        optimizer.apply(list(gradients), list(variables))


def replicas() -> int:
    return _processes.count()


def replica() -> Any:
    return _processes.rank()


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    for gradient in gradients:
        if gradient is not None:
            torch.distributed.all_reduce(gradient)
    return gradients


def dense(gradient: Any) -> Any:
    return gradient
