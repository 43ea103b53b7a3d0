"""What a step needs that differs by backend. Each module here has the same functions:

- `native_step(model, step, training)`: `step(data)` in the form that Keras's trainer calls.
- `rehearse(model, step, batch)`: runs `step` once, for its Python side only.
- `differentiate(objective, variables)`: the gradients of `objective()[0]`, and `objective()[1]`.
- `linearize(objectives, variables)`, for a list of losses as `objectives()[0]`: a function from
  their numbers to each variable's flat gradients as rows, their count, and `objectives()[1]`.
- `pull_back(model, function, inputs)`: a function from a factor to the differentiable gradients of
  `function(inputs)[0]` times that, and `function(inputs)[1]`.
- `can_branch()`: whether a sum over the replicas may stand within `ops.cond`.
- `apply(optimizer, gradients, variables)`, for gradients that are already reduced.
- `replicas()`, this one's number `replica()`, `sum_over_replicas(gradients)` and `dense(gradient)`.
"""

import importlib
from typing import Any

import keras


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{keras.backend.backend()}"), name)
