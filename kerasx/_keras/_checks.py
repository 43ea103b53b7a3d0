"""Makes a private name that Keras has changed an error, and never a silent change."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import keras

Undo = Callable[[], None]
P = ParamSpec("P")
R = TypeVar("R")


def unsupported(fault: str) -> RuntimeError:
    return RuntimeError(
        f"kerasx doesn't work with Keras {keras.__version__}: {fault}. It is tested with Keras "
        "3.10 to 3.16: install one of those, or upgrade kerasx."
    )


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            raise unsupported(f"its {kind.__name__} has no `{name}`")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that reads Keras's private names, to explain a missing one."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except AttributeError as error:
            if error.name and error.name.startswith("_"):
                require(error.obj, error.name)
            raise

    return call


def assign(owner: object, name: str, value: object) -> None:
    """Sets a private attribute of Keras's, and raises if the attribute doesn't exist.

    A plain assignment would also succeed if Keras no longer read the name.
    """
    require(owner, name)
    setattr(owner, name, value)


def shadow(owner: object, name: str, value: object) -> Undo:
    """Replaces an attribute of one instance, unseen by Keras's tracking. Returns the undo."""
    require(owner, name)
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value

    def undo() -> None:
        if attributes.get(name) is value:
            del attributes[name]
            attributes.update(previous)

    return undo
