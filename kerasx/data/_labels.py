"""Class labels, as users give them."""

from typing import Any

import keras
import numpy as np


def as_labels(labels: Any) -> np.ndarray:
    """One label for each row, of any type that sorts."""
    array = (
        keras.ops.convert_to_numpy(labels) if keras.ops.is_tensor(labels) else np.asarray(labels)
    )
    if array.shape[1:] not in ((), (1,)) or not array.ndim or not len(array):
        raise ValueError(
            "`labels` must have one class for each row; for one-hot labels, take their `argmax`. "
            f"Received: shape {array.shape}"
        )
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"`labels` can't be NaN, but row {np.isnan(array).argmax()} is.")
    return array.reshape(-1)


def classes_of(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class as a number from 0, and each class's size."""
    _, numbers, sizes = np.unique(as_labels(labels), return_inverse=True, return_counts=True)
    return numbers, sizes
