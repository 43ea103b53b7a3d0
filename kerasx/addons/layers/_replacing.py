"""Lets a layer compute with other values than those of its variables."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from kerasx import _keras


@contextlib.contextmanager
def replaced(layer: keras.Layer, pairs: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Puts each value in the attributes that hold its variable."""
    values = {id(variable): value for variable, value in pairs if variable is not None}
    with contextlib.ExitStack() as undo:
        for name, held in list(vars(layer).items()):
            if id(held) in values:
                value = keras.ops.cast(values[id(held)], layer.compute_dtype)
                undo.callback(_keras.shadow(layer, name, value))
        yield
