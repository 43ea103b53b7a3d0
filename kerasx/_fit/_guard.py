"""Closes a `fit` that raises."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Guard:
    """Closes the `Fit` when the code inside it raises.

    Keras doesn't tell a callback that `fit` has raised, so all that can raise runs in a guard.
    """

    def __init__(self, close: Callable[[], None]) -> None:
        self._close, self._depth = close, 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._depth -= 1
        # Only the outermost guard closes, because a callback may yet catch the error.
        if kind and not self._depth:
            self._close()

    def around(self, function: Callable[..., T]) -> Callable[..., T]:
        def guarded(*arguments: Any, **keywords: Any) -> T:
            with self:
                return function(*arguments, **keywords)

        return guarded
