"""The loss that Keras has given to each output."""

import inspect
import threading
from typing import Any, NamedTuple

import keras

from kerasx._keras._checks import checked


class OutputLoss(NamedTuple):
    name: str  # This is the output's name, as the logs have it.
    loss: keras.Loss
    weight: Any


class _Recording:
    """Keeps a loss's value by thread, as TensorFlow's replicas take turns within a pass."""

    def __init__(self, loss: keras.Loss) -> None:
        self.__wrapped__ = loss
        self.values: dict[int, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        self.values[threading.get_ident()] = value = self.__wrapped__(*arguments)
        return value


@checked
def output_losses(model: keras.Model) -> list[OutputLoss]:
    """Returns the loss of each output, in the order in which Keras calls them."""
    listed = model._compile_loss._flat_losses
    return [OutputLoss(each.name, inspect.unwrap(each.loss), each.loss_weights) for each in listed]


@checked
def record_output_losses(model: keras.Model) -> None:
    """Makes `recorded_values` have each output's loss, since Keras returns only their sum."""
    listed = model._compile_loss._flat_losses
    listed[:] = [
        each if isinstance(each.loss, _Recording) else each._replace(loss=_Recording(each.loss))
        for each in listed
    ]


@checked
def recorded_values(model: keras.Model) -> list[Any]:
    """Returns each output's loss in the last `compute_loss`, before it was weighted."""
    return [
        each.loss.values.pop(threading.get_ident()) for each in model._compile_loss._flat_losses
    ]
