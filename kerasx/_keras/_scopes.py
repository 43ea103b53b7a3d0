"""Scopes, masks and the arithmetic of losses."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope
from keras.src.losses import loss as loss_module

get_mask: Callable[[Any], Any] = masking.get_keras_mask
set_mask: Callable[[Any, Any], None] = masking.set_keras_mask
match_ranks: Callable[[Any, Any], tuple[Any, Any]] = loss_module.squeeze_or_expand_to_same_rank
# On TensorFlow, a `Loss` divides its mean by the number of replicas.
divided: Callable[[Any], Any] = loss_module.scale_loss_for_distribution
undivided: Callable[[Any], Any] = loss_module.unscale_loss_for_distribution
is_inferring_shapes: Callable[[], bool] = symbolic_scope.in_symbolic_scope
current_scope: Callable[[], keras.StatelessScope] = stateless_scope.get_stateless_scope


def scope_values(scope: keras.StatelessScope) -> dict[int, Any]:
    """The scope's own dict of values, by the `id` of their variables."""
    return scope.state_mapping


def outside_traces() -> contextlib.AbstractContextManager[Any]:
    """Returns a context whose operations stay out of any trace.

    TensorFlow builds within the trace of a step, where an assignment would be repeated.
    """
    if keras.backend.backend() != "tensorflow":
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.init_scope()


def is_in_model_call() -> bool:
    """Whether a layer is being called, or a step rehearsed."""
    in_layer = global_state.get_global_attribute("current_call_ctx") is not None
    return in_layer or stateless_scope.in_stateless_scope() or is_inferring_shapes()
