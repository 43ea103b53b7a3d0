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
