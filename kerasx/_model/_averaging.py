"""The mean of a model's weights, and the batch statistics that go with it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from kerasx import _keras
from kerasx._model import _arrays, _places
from kerasx._model._undisturbed import undisturbed


class Mean:
    """A running mean, so it takes one copy however many go in. A constant comes out exactly."""

    def __init__(self, count: int = 0, arrays: dict[str, np.ndarray] | None = None) -> None:
        self.count, self.arrays = count, arrays or {}

    def add(self, weights: Iterable[tuple[str, np.ndarray]]) -> None:
        self.count += 1
        for key, values in weights:
            if (mean := self.arrays.get(key)) is None:
                self.arrays[key] = np.array(values, "float64" if values.itemsize > 4 else "float32")
            # Equal arrays are skipped, because subtracting equal infinities gives NaN.
            elif not np.array_equal(mean, values):
                change = np.asarray(values.astype(mean.dtype) - mean)
                mean += np.divide(change, self.count, out=change)


def is_averaged(values: Any) -> bool:
    """Returns whether values are floats. Counters and seeds are integers, and aren't averaged."""
    return "float" in str(values.dtype)


def batch_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """Returns the batch normalization layers that update their statistics: the unfrozen ones."""
    layers = _places.layer_places(model).values()
    return [n for n in layers if isinstance(n, keras.layers.BatchNormalization) and n.trainable]


def can_be_called(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def recompute_statistics(model: keras.Model, inputs: Iterable[Any]) -> bool:
    """Sets batch normalization's mean and variance to those over all the batches of `inputs`.

    Returns whether there was a batch.
    """
    layers = batch_norms(model)
    moments = [_Moments() for _ in layers]
    with undisturbed(model), contextlib.ExitStack() as exits:
        exits.enter_context(_without_gradients())
        for layer, each in zip(layers, moments, strict=True):
            exits.callback(setattr, layer, "momentum", layer.momentum)
            layer.momentum = 0.0  # The layer then keeps just the statistics of its last call.
            exits.callback(_keras.shadow(layer, "call", each.around_call_of(layer)))
        for x in inputs:
            model(x, training=True)
    for layer, each in zip(layers, moments, strict=True):
        if each.rows:
            layer.moving_mean.assign(each.mean.astype(layer.moving_mean.dtype))
            variance = each.squares / each.rows
            layer.moving_variance.assign(variance.astype(layer.moving_variance.dtype))
    return any(each.rows for each in moments)


def assign(variables: Mapping[str, keras.Variable], mean: Mean) -> None:
    for key, values in mean.arrays.items():
        variables[key].assign(values.astype(variables[key].dtype))


class _Moments:
    """Pools batches, so that the variance has the spread between them as well."""

    def __init__(self) -> None:
        self.rows, self.mean, self.squares = 0, np.zeros(()), np.zeros(())

    def around_call_of(self, layer: keras.layers.BatchNormalization) -> Callable[..., Any]:
        """Wraps the layer's `call` to count each call, as a shared layer has several per batch."""
        call = layer.call

        def counted(inputs: Any, *arguments: Any, **keywords: Any) -> Any:
            outputs = call(inputs, *arguments, **keywords)
            rows = math.prod(inputs.shape) // inputs.shape[layer.axis]
            self.add(rows, layer.moving_mean, layer.moving_variance)
            return outputs

        return counted

    def add(self, rows: int, mean: keras.Variable, variance: keras.Variable) -> None:
        change, total = _arrays.view(mean) - self.mean, self.rows + rows
        within = rows * _arrays.view(variance).astype("float64")
        self.squares = self.squares + within + change**2 * self.rows * rows / total
        self.rows, self.mean = total, self.mean + change * rows / total


def _without_gradients() -> contextlib.AbstractContextManager[Any]:
    if keras.backend.backend() != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()
