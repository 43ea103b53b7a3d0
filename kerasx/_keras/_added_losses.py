"""The terms that layers give to `add_loss`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras._checks import checked, shadow


class AddedLosses:
    """Collects all terms of a model. Keras's own list has only a layer's last outermost call.

    It keeps them by thread, as TensorFlow's replicas take turns within a pass, at each all-reduce.
    """

    def __init__(self) -> None:
        self._lists: dict[int, list[list[Any]]] = {}
        self._shadows = contextlib.ExitStack()

    @contextlib.contextmanager
    def collecting(self, model: keras.Model) -> Iterator[list[Any]]:
        if not any(self._lists.values()):
            for layer in _layers(model):
                self._shadows.callback(shadow(layer, "add_loss", self._add))
        own = self._lists.setdefault(threading.get_ident(), [])
        own.append([])
        try:
            yield own[-1]
        finally:
            own.pop()
            if not any(self._lists.values()):
                self._lists.clear()
                self._shadows.close()

    @property
    def is_collecting(self) -> bool:
        return bool(self._lists.get(threading.get_ident()))

    def pass_on(self, terms: list[Any]) -> None:
        """Hands what a nested `collecting` found to the one around it, if there is one."""
        if self.is_collecting:
            self._add(terms)

    def _add(self, loss: Any) -> None:
        self._lists[threading.get_ident()][-1].extend(keras.tree.flatten(loss))


@checked
def _layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())
