"""The gradient of a function with respect to its inputs, which can be differentiated again."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._keras._added_losses import AddedLosses
from kerasx._model import _places
from kerasx._model._arrays import widened
from kerasx.models import _backend
from kerasx.models._step import add_up

# In float16 the largest gradient is lifted towards 2**-4, which leaves room for larger ones inside
# the network. The factor itself must fit into float16.
_TARGET_EXPONENT, _LARGEST_EXPONENT = -4, 14


def input_gradients(
    model: keras.Model, added_losses: AddedLosses, function: Callable[[Any], Any], inputs: Any
) -> Any:
    leaves = keras.tree.flatten(inputs)
    if not callable(function):
        raise TypeError(f"`function` must be a function. Received: {type(function).__name__}")
    _check_floats("`inputs` must be tensors of floats. Let `function` close over others", leaves)
    tensors, masks = list(map(ops.convert_to_tensor, leaves)), list(map(_keras.get_mask, leaves))
    dtypes: set[str] = set()

    def total(points: list[Any]) -> tuple[Any, list[Any]]:
        given = [ops.cast(point, each.dtype) for point, each in zip(points, tensors, strict=True)]
        for tensor, mask in zip(given, masks, strict=True):
            if mask is not None:
                _keras.set_mask(tensor, mask)
        with added_losses.collecting(model) as added:
            outputs = keras.tree.flatten(function(keras.tree.pack_sequence_as(inputs, given)))
        _check_floats("`function` must return tensors of floats", outputs)
        dtypes.update(map(_dtype, [*given, *outputs]))
        return add_up([ops.sum(widened(each)) for each in outputs]), added

    gradients_times, added = _backend.pull_back(model, total, list(map(widened, tensors)))
    added_losses.pass_on(added)
    gradients = gradients_times(1.0)
    layers = _places.layer_places(model).values()
    if "float16" in dtypes or any(each.compute_dtype == "float16" for each in layers):
        # The loss scale won't do here: it is found by overflowing, which would make the loss NaN.
        peaks = [ops.max(ops.abs(ops.cast(each, "float32")), initial=0) for each in gradients]
        room = _TARGET_EXPONENT - ops.log2(ops.stop_gradient(ops.max(ops.stack(peaks))))
        scale = ops.round(ops.exp2(ops.clip(ops.floor(room), 0, _LARGEST_EXPONENT)))
        # A gradient inside the network may be far larger than the inputs', as behind a saturation.
        is_finite = ops.stack([ops.all(ops.isfinite(each)) for each in gradients_times(scale)])
        scale = ops.where(ops.all(is_finite), scale, 1)
        gradients = [each / ops.cast(scale, each.dtype) for each in gradients_times(scale)]
    return keras.tree.pack_sequence_as(inputs, gradients)


def _check_floats(rule: str, values: list[Any]) -> None:
    def kind(value: Any) -> str:
        has_values = hasattr(value, "dtype") and not isinstance(value, keras.KerasTensor)
        return _dtype(value) if has_values else type(value).__name__

    if not values or not all("float" in kind(each) for each in values):
        raise TypeError(f"{rule}. Received: {list(map(kind, values))}")


def _dtype(tensor: Any) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)
