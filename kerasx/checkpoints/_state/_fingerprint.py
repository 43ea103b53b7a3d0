"""A checksum of any value, which is the same in every process and cheap for large values."""

import collections
import itertools
import operator
import os
import types
import zlib
from collections.abc import Callable, Container, Mapping
from typing import Any

import keras
import numpy as np

from kerasx._model import _arrays

SCALAR = bool | int | float | complex | str | bytes | np.generic | os.PathLike | None

# Beyond these sizes, evenly spaced samples stand for the whole.
_ARRAY_BYTES = 16 << 20
_ARRAY_SAMPLES = 16384
_SCALARS = 20_000
_OBJECTS = 256
_DEPTH = 4
_unknown = itertools.count()
_WITHOUT_STATE = type | types.ModuleType | types.FunctionType | types.MethodType
# The objects of these packages only show or report things.
_DISPLAYS = {"IPython", "logging", "matplotlib", "mlflow", "rich", "tensorboard", "tqdm", "wandb"}


def is_display(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package in _DISPLAYS or isinstance(value, keras.utils.Progbar)


def fingerprint(
    value: Any,
    known: Container[int] = (),
    state_of: Callable[[Any], Any] = lambda value: value,
    package: str = "__main__",
) -> int:
    """Two values with one fingerprint are all but certainly equal, in what was sampled.

    Args:
        value: An object stands for its attributes, to a small depth.
        known: The `id`s of objects that stand for themselves, whatever happens to them.
        state_of: Returns what stands for an object, or the object.
        package: Objects from other packages have caches, so only their public attributes count.
    """

    def summary(value: Any, depth: int) -> Any:
        if isinstance(value, SCALAR):
            return value
        if (
            id(value) in known
            or isinstance(value, _WITHOUT_STATE)
            or is_display(value)
            or not depth
        ):
            return getattr(value, "__qualname__", type(value).__name__)
        value = state_of(value)
        if hasattr(value, "iloc"):
            value = value.iloc[:: len(value) // _ARRAY_SAMPLES + 1].to_numpy()
        if _is_dense(value):
            return _array_summary(value)
        if isinstance(value, Mapping):
            value = list(value.items())
            return len(value), [(summary(k, 1), summary(v, depth - 1)) for k, v in _some(value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(summary(item, depth - 1)) for item in value)
        if isinstance(value, list | tuple | collections.deque):
            return len(value), [summary(item, depth - 1) for item in _some(value)]
        if isinstance(value, types.GeneratorType) and value.gi_frame:
            return value.gi_frame.f_lasti, summary(dict(value.gi_frame.f_locals), depth - 1)
        if isinstance(value, collections.abc.Iterator):
            if hasattr(value, "get_next_as_optional"):
                return next(_unknown)  # Nothing shows whether a `tf.data` iterator has moved.
            return repr(value) if type(value) is itertools.count else operator.length_hint(value)
        if not hasattr(value, "__dict__"):
            return repr(value) if " at 0x" not in repr(value) else type(value).__name__
        is_own = type(value).__module__.partition(".")[0] in (package, "__main__")
        shown = {n: v for n, v in vars(value).items() if is_own or not n.startswith("_")}
        return type(value).__name__, summary(shown, depth)

    return zlib.crc32(repr(summary(value, _DEPTH)).encode(errors="replace"))


def _some(items: Any) -> Any:
    is_flat = items and isinstance(next(iter(items)), SCALAR)
    step = len(items) // (_SCALARS if is_flat else _OBJECTS) + 1
    return items if step == 1 else [*itertools.islice(items, 0, None, step), items[-1]]


def _is_dense(value: Any) -> bool:
    is_array = _arrays.is_array(value) or (hasattr(value, "numpy") and hasattr(value, "shape"))
    is_here = getattr(value, "is_fully_addressable", True)
    return is_array and is_here and not _arrays.is_sparse(value)


def _array_summary(value: Any) -> Any:
    shape = tuple(value.shape)
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        value = _arrays.view(value)
    values = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if values.nbytes > _ARRAY_BYTES or values.dtype == object:
        values = values.flat[:: values.size // _ARRAY_SAMPLES + 1]
    if values.dtype == object:
        return shape, [each if isinstance(each, SCALAR) else None for each in values.flat]
    return (
        shape,
        values.dtype.name,
        zlib.crc32(np.ascontiguousarray(values).reshape(-1).view("u1").data),
    )
