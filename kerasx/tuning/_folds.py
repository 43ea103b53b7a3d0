"""Cross-validation: the rows of each fold, and the arguments that `fit` gets for it."""

import copy
import inspect
import numbers
import zlib
from typing import Any

import keras
import numpy as np

from kerasx._keras import _array_data
from kerasx._messages import check_int

_FIT_ARGUMENTS = list(inspect.signature(keras.Model.fit).parameters)[1:]
_SPLIT = ("x", "y", "sample_weight")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Folds:
    """They are drawn once, so every trial is scored on the same rows."""

    def __init__(self, cv: Any, groups: Any, arguments: Arguments) -> None:
        given = _by_name(arguments)
        count = _checked_row_count(given, cv)
        if groups is not None and len(groups) != count:
            raise ValueError(
                f"`groups` must have a value for each of the {count} rows. "
                f"Received: groups of length {len(groups)}"
            )
        labels = _labels(given.get("y"))
        if isinstance(cv, numbers.Number):
            cv = _splitter_for(check_int("cv", cv, minimum=2), labels, groups is not None)
        if isinstance(cv, str | type) or not (hasattr(cv, "split") or np.iterable(cv)):
            raise TypeError(
                "`cv` must be a number of folds, a scikit-learn splitter, or pairs of training and "
                f"validation rows. Received: cv={cv!r}"
            )
        if getattr(cv, "random_state", 0) is None:  # A restart must draw the same folds.
            cv = copy.copy(cv)
            cv.random_state = 0
        pairs = cv.split(np.empty((count, 0)), labels, groups) if hasattr(cv, "split") else cv
        rows = np.arange(count)
        self._pairs = [(rows[training], rows[validation]) for training, validation in pairs]
        if not self._pairs or not all(len(each) for pair in self._pairs for each in pair):
            raise ValueError(f"`cv` must give folds with rows on both sides. Received: cv={cv!r}")

    def __len__(self) -> int:
        return len(self._pairs)

    @property
    def checksums(self) -> list[list[int]]:
        return [[zlib.crc32(each.astype("<i8")) for each in pair] for pair in self._pairs]

    def arguments_of(self, fold: int, arguments: Arguments) -> Arguments:
        """Each argument stays in its place, as a hypermodel's `fit` may have other names."""
        (args, kwargs), given = arguments, _by_name(arguments)
        data = {name: given[name] for name in _SPLIT if given.get(name) is not None}
        training, validation = (_rows_of(data, rows) for rows in self._pairs[fold])
        held_out = keras.utils.pack_x_y_sample_weight(*map(validation.get, _SPLIT))
        new = {**training, "validation_data": held_out if len(data) > 1 else (held_out,)}
        in_places = [new.pop(name, each) for name, each in zip(_FIT_ARGUMENTS, args, strict=False)]
        return tuple(in_places), {**kwargs, **new}


def _by_name(arguments: Arguments) -> dict[str, Any]:
    return {**dict(zip(_FIT_ARGUMENTS, arguments[0], strict=False)), **arguments[1]}


def _checked_row_count(given: dict[str, Any], cv: Any) -> int:
    if given.get("validation_data") is not None or given.get("validation_split"):
        name = "validation_split" if given.get("validation_split") else "validation_data"
        raise ValueError(
            f"`cv` validates each fold on its own rows, so leave `{name}` out. Received: cv={cv!r}"
        )
    counts = {}
    for name in (each for each in _SPLIT if each == "x" or given.get(each) is not None):
        if given.get(name) is None or not _array_data.is_arrays(given[name]):
            raise TypeError(
                f"`cv` splits rows, so `{name}` must be a NumPy array, a tensor or a table, or "
                "several in a list or dict. "
                f"Received: {name} of type {type(given.get(name)).__name__}"
            )
        counts[name] = {n.shape[0] for n in keras.tree.flatten(given[name]) if n is not None}
    if len(all_counts := set().union(*counts.values())) != 1:
        raise ValueError(f"`cv` needs arrays with the same number of rows. Received: {counts}")
    return int(all_counts.pop())


def _labels(y: Any) -> np.ndarray | None:
    """Returns the first target, with one-hot rows as the numbers of their classes."""
    first = keras.tree.flatten(y)[0]
    if first is None or None in first.shape or len(first.shape) > 2:
        return None
    labels = first.toarray() if hasattr(first, "toarray") else _array_data.to_numpy(first)
    if labels.ndim == 1 or labels.shape[1] == 1:
        return labels.reshape(-1)
    is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
    return labels.argmax(axis=1) if is_one_hot else labels


def _splitter_for(count: int, labels: np.ndarray | None, has_groups: bool) -> Any:
    """As in scikit-learn, classes are spread evenly over the folds, and rows aren't shuffled."""
    from sklearn import model_selection

    has_classes = (
        labels is not None
        and labels.ndim == 1
        and (labels.dtype.kind != "f" or (labels % 1 == 0).all())
        and len(np.unique(labels)) * count <= len(labels)
    )
    name = f"{'Stratified' * bool(has_classes)}{'Group' * has_groups}KFold"
    return getattr(model_selection, name)(count)


def _rows_of(data: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    def take(array: Any) -> Any:
        if type(array).__module__.startswith("tensorflow"):
            import tensorflow as tf

            return tf.gather(array, rows)
        if hasattr(array, "tocsr"):
            return array.tocsr()[rows]
        return None if array is None else getattr(array, "iloc", array)[rows]

    return keras.tree.map_structure(take, data)
