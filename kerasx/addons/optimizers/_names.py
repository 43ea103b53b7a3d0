"""Regexes for variables, which addons searched for in the names that Keras 2 gave them."""

import functools
import gc
import re
from collections.abc import Sequence
from typing import Any

import keras

Patterns = str | Sequence[str] | None


def as_patterns(name: str, patterns: Patterns) -> tuple[str, ...]:
    listed = (patterns,) if isinstance(patterns, str) else tuple(patterns or ())
    try:
        return tuple(re.compile(each).pattern for each in listed)
    except (re.error, TypeError) as error:
        raise ValueError(f"`{name}` must be regexes. Received: {name}={patterns!r}") from error


def names_of(variable: Any) -> list[str]:
    """Returns `a/b/kernel:0`, `b/kernel:0` and `kernel:0`. One of them is Keras 2's name."""
    parts = getattr(variable, "path", variable.name).removesuffix(":0").split("/")
    return ["/".join(parts[start:]) + ":0" for start in range(len(parts))]


def matching(variables: Sequence[Any], patterns: tuple[str, ...]) -> set[int]:
    """Returns the `id`s of the variables that a pattern matches.

    Keras 3 puts a `Sequential`'s name before its variables' names, and Keras 2 didn't. So that
    name counts only for a pattern that spells it out.
    """
    sequentials = functools.cache(lambda: _sequentials_with(variables))

    def is_matched(names: list[str], pattern: str) -> bool:
        for name in reversed(names):
            owner = name.partition("/")[0]
            is_needed = name.count("/") > 1 and re.search(pattern, names[0])
            if is_needed and owner not in pattern and owner in sequentials():
                return False
            if re.search(pattern, name):
                return True
        return False

    return {id(n) for n in variables if any(is_matched(names_of(n), each) for each in patterns)}


def _sequentials_with(variables: Sequence[Any]) -> set[str]:
    """Neither a variable nor an optimizer knows its model, so this looks through all objects."""
    models = (each for each in gc.get_objects() if issubclass(type(each), keras.Sequential))
    wanted = set(map(id, variables))
    return {n.name for n in models if vars(n).get("built") and wanted & set(map(id, n.weights))}
