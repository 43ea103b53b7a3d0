"""Gives one object more methods and properties, and leaves its class as it is."""

import functools


def extend(instance: object, before: tuple[type, ...] = (), after: tuple[type, ...] = ()) -> None:
    """Makes it an instance of a subclass that has these further bases."""
    if not all(isinstance(instance, each) for each in (*before, *after)):
        kind: type = type(instance)
        object.__setattr__(instance, "__class__", _subclass(kind, before, after))


@functools.cache
def _subclass(kind: type, before: tuple[type, ...], after: tuple[type, ...]) -> type:
    # Keras saves an object under the name of its `__class__`, so files stay what they were.
    attributes = {"__class__": property(lambda _: kind), "__module__": kind.__module__}
    return type(kind.__name__, (*before, kind, *after), attributes)
