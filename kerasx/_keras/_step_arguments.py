"""Values that enter a model's compiled steps on JAX as arguments, and not as constants."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras

from kerasx._keras._checks import checked, shadow

_tracing = threading.local()


class Source(Protocol):
    value: Any


def argument_for(source: Source) -> Any:
    """The source's value in the step that is being traced, if that step takes it."""
    return getattr(_tracing, "arguments", {}).get(id(source))


@checked
def add_step_argument(model: keras.Model, source: Source) -> None:
    """Makes the model's train and test functions, once remade, read `source` at each call."""
    make = model._make_function
    if isinstance(make, _MakerWithArguments):
        make.sources[id(source)] = source
    # Earlier releases have compiled the step by the time that they pass it to this method.
    elif "out_shardings" in inspect.signature(make).parameters:
        shadow(model, "_make_function", _MakerWithArguments(make, source))


class _MakerWithArguments:
    """Carries the values as one more part of the state, which Keras takes through its loops."""

    def __init__(self, make: Callable[..., Any], source: Source) -> None:
        self.make, self.sources = make, {id(source): source}

    def __call__(self, step: Any, out_shardings: Any = None, **options: Any) -> Any:
        # Only `predict` concatenates outputs, and it has no loss.
        if options.get("concatenate_outputs"):
            return self.make(step, out_shardings=out_shardings, **options)
        sources = dict(self.sources)

        def step_with_values(state: Any, data: Any) -> Any:
            with _passing(dict(zip(sources, state[-1], strict=True))):
                logs, ended = step(state[:-1], data)
            return logs, (*ended, state[-1])

        if out_shardings:
            out_shardings = (out_shardings[0], (*out_shardings[1], None))
        function = self.make(step_with_values, out_shardings=out_shardings, **options)

        def call(state: Any, iterator: Any) -> Any:
            logs, ended = function((*state, [each.value for each in sources.values()]), iterator)
            return logs, ended[:-1]

        return call


@contextlib.contextmanager
def _passing(arguments: dict[int, Any]) -> Iterator[None]:
    previous, _tracing.arguments = getattr(_tracing, "arguments", {}), arguments
    try:
        yield
    finally:
        _tracing.arguments = previous
