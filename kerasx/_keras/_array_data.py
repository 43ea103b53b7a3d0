"""How `fit` checks, converts and batches arrays."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing

from kerasx._keras._checks import require

require(array_data_adapter, "ArrayDataAdapter", "can_convert_arrays")
require(array_slicing, "convert_to_sliceable", "TensorflowSparseWrapper")


def is_arrays(structure: Any) -> bool:
    return array_data_adapter.can_convert_arrays(structure)


def default_batch_size(rows: int, steps_per_epoch: int | None) -> int:
    stand_in = np.empty((rows, 0))
    return array_data_adapter.ArrayDataAdapter(stand_in, steps=steps_per_epoch).batch_size


def to_numpy(dense: Any) -> np.ndarray:
    """A table's or a tensor's values, in the shape and the type that `fit` gives the model."""
    sliceable = array_slicing.convert_to_sliceable(dense)
    return sliceable.convert_to_numpy(sliceable.array)


def sparse_rows(sparse: Any) -> Callable[[np.ndarray], Any]:
    """A function from indices to rows of a sparse or ragged array, as the backend takes them."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        tensor = array_slicing.convert_to_sliceable(sparse, target_backend=backend)
        is_wrapped = isinstance(tensor, array_slicing.TensorflowSparseWrapper)
        return array_slicing.convert_to_sliceable(
            tensor.sparse if is_wrapped else tensor
        ).__getitem__
    sliceable = array_slicing.convert_to_sliceable(sparse, target_backend=backend)
    convert = getattr(sliceable, f"convert_to_{backend}_compatible")
    return lambda rows: convert(sliceable[rows])
