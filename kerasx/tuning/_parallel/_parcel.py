"""All that a trial needs, in one file whose arrays the workers map into their memory."""

import contextlib
import inspect
import io
import mmap
import pickle
import sys
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import keras
import numpy as np

from kerasx._keras import _tf_sending
from kerasx._model import _places
from kerasx.tuning._parallel import _settings

NAME = "parcel"
_SHARED_BYTES, _ALIGNMENT = 1 << 16, 64


def write(path: Path, content: Any, oracle: Any) -> None:
    """The file has the large arrays, then their places and the pickle, then where those begin."""
    places: list[slice] = []
    with path.open("wb") as file:

        def keeps_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _SHARED_BYTES:
                start = file.seek(-file.tell() % _ALIGNMENT, io.SEEK_CUR)
                places.append(slice(start, start + file.write(raw)))
            return raw.nbytes < _SHARED_BYTES

        pickler = _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=keeps_inside)
        pickler.oracle = oracle
        try:
            pickler.dump(_settings.as_calls())
            pickler.dump(content)
        except (pickle.PicklingError, TypeError, ValueError, NotImplementedError) as error:
            raise TypeError(
                "With `workers`, the tuner, the hypermodel and the arguments of `search` are "
                f"pickled for other processes, and one of them can't be: {error}. Make such an "
                "object, as a generator or an open file, in `HyperModel.fit`."
            ) from error
        end = file.tell()
        pickle.dump(places, file)
        file.write(pickled.getbuffer())
        file.write(end.to_bytes(8))


def read(file: BinaryIO, oracle: Any) -> Any:
    """Returns a new copy. Its arrays share their memory until they are written to."""
    whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    rest = io.BytesIO(whole[int.from_bytes(whole[-8:]) :])
    places = pickle.load(rest)
    unpickler = _Unpickler(rest, buffers=[whole[each] for each in places])
    unpickler.oracle = oracle
    for call in unpickler.load():
        call()
    return unpickler.load()


class _Pickler(cloudpickle.Pickler):
    oracle: Any

    def persistent_id(self, value: Any) -> str | None:
        return "oracle" if value is self.oracle else None

    def reducer_override(self, value: Any) -> Any:
        """NumPy shares only plain, contiguous arrays by itself, so others are made such."""
        tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode != "c":
            order = "F" if np.isfortran(value) else "C"
            return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, order)
        if type(value) is np.memmap or (type(value) is np.ndarray and not value.flags.forc):
            return np.ascontiguousarray(value).__reduce_ex__(5)
        if torch and type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such tensor.
                return torch.from_numpy, (value.numpy(),)
        if tf and isinstance(value, tf.data.Dataset):
            return _tf_sending.from_graph, (_tf_sending.as_graph(value), value.element_spec)
        if isinstance(value, keras.Layer) and (own := _own_classes_in(value)):
            return _with_custom_objects, (own, *value.__reduce__())
        return super().reducer_override(value)


def _own_classes_in(layer: keras.Layer) -> dict[str, Any]:
    """Keras pickles a layer as its config, which has only the names of classes and functions."""
    parts = _places.layer_places(layer).values()
    used = [each for n in parts for each in (type(n), getattr(n, "activation", None))]
    named = (each for each in used if inspect.isclass(each) or inspect.isfunction(each))
    return {each.__name__: each for each in named if not each.__module__.startswith("keras.")}


def _with_custom_objects(custom_objects: dict[str, Any], load: Any, arguments: Any) -> Any:
    with keras.saving.custom_object_scope(custom_objects):
        return load(*arguments)


class _Unpickler(pickle.Unpickler):
    oracle: Any

    def persistent_load(self, name: str) -> Any:
        return self.oracle
