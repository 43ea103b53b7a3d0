"""The terms of a combined loss: their `Loss` objects, their names and their metrics."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasx import _keras
from kerasx._messages import warn
from kerasx._model._arrays import widened


def as_loss(identifier: Any) -> keras.Loss:
    loss = (
        keras.losses.get(identifier)
        if isinstance(identifier, str) or callable(identifier)
        else None
    )
    if loss is None:
        raise TypeError(f"A loss must be a `Loss`, a function or a name. Received: {identifier!r}")
    if isinstance(loss, keras.Loss):
        return loss
    name = identifier if isinstance(identifier, str) else _function_name(loss)
    return FunctionLoss(loss, name=name)


def name_of(loss: keras.Loss) -> str:
    """Without the counter in an automatic name, which changes when a notebook cell runs twice."""
    automatic = re.fullmatch(rf"({_keras.snake_case(type(loss).__name__)})_\d+", loss.name)
    return automatic[1] if automatic else loss.name


def is_from_keras(loss: keras.Loss) -> bool:
    """Such a loss takes one tensor each of labels and predictions, and no structure."""
    origin = loss.function if isinstance(loss, FunctionLoss) else type(loss)
    return getattr(origin, "__module__", "").startswith("keras.")


def evaluate(name: str, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
    """A term's value, in float32 at least."""
    if (keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred)) and is_from_keras(loss):
        tensors = keras.tree.flatten([y_true, y_pred])
        if len(tensors) != 2:
            raise ValueError(
                f"The loss {name!r} takes one tensor each of labels and predictions, but a term "
                "gets their whole structures. Wrap it in a function that picks its parts, or "
                "compile with a dict that has a loss for each output, or with a list for each: "
                "`[['mse'], ['mae']]`."
            )
        y_true, y_pred = tensors
    if keras.tree.is_nested(sample_weight):
        raise ValueError(
            f"`sample_weight` must be one array, or a dict with one for each term such as {name!r}."
            f" Received: {keras.tree.map_structure(lambda _: '...', sample_weight)}"
        )
    with _masked_like_outputs(name, loss, y_pred):
        value = loss(y_true, y_pred, sample_weight)
    if tuple(value.shape) != ():
        raise ValueError(
            f"Each term must reduce to a scalar, but {name!r} has reduction={loss.reduction!r}."
        )
    return widened(value)


@contextlib.contextmanager
def _masked_like_outputs(name: str, loss: keras.Loss, y_pred: Any) -> Iterator[None]:
    """Keras looks for a mask on the predictions as a whole, so it misses those in a structure."""
    leaves = keras.tree.flatten(y_pred) if keras.tree.is_nested(y_pred) else []
    masks = {id(mask): mask for mask in map(_keras.get_mask, leaves) if mask is not None}
    call = loss.call

    def masked_call(labels: Any, predictions: Any) -> Any:
        values = call(labels, predictions)
        fitting = [mask for mask in masks.values() if tuple(mask.shape) == tuple(values.shape)]
        if len(fitting) > 1:
            warn(f"The outputs have different masks, so none is applied to the loss {name!r}.")
        elif fitting:
            _keras.set_mask(values, fitting[0])
        return values

    with contextlib.ExitStack() as stack:
        if masks:
            stack.callback(_keras.shadow(loss, "call", masked_call))
        yield


@keras.saving.register_keras_serializable("kerasx")
class FunctionLoss(keras.Loss):
    """Keras's own wrapper demands that labels and predictions have the same structure."""

    def __init__(self, function: Callable[[Any, Any], Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function = function

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        is_nested = keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred)
        if sample_weight is None and not is_nested and _keras.get_mask(y_pred) is None:
            # A plain mean takes Keras a dozen ops, which PyTorch pays for at each step.
            values = self.call(*(ops.convert_to_tensor(y, self.dtype) for y in (y_true, y_pred)))
            if _keras.get_mask(values) is None:
                values = ops.convert_to_tensor(values)
                return _keras.divided(ops.mean(values)) if len(values.shape) else values
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        if not (keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred)):
            y_true, y_pred = _keras.match_ranks(y_true, y_pred)
        return self.function(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "function": keras.saving.serialize_keras_object(self.function),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FunctionLoss":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("kerasx")
class TermMean(keras.metrics.Mean):
    """A term's mean over the epoch, weighted by batch size as `loss` is."""

    def __init__(self, loss: keras.Loss, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.loss = loss
        _keras.mark_lower_is_better(self)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        value = _keras.undivided(evaluate(self.name, self.loss, y_true, y_pred, sample_weight))
        super().update_state(ops.stop_gradient(value), ops.shape(y_pred)[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TermMean":
        return cls(**keras.saving.deserialize_keras_object(config))


def _function_name(function: Any) -> str:
    # A `functools.partial` has its name in the function that it wraps.
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", None) or _keras.snake_case(type(function).__name__)
    return name.strip("<>")
