"""One way to read every kind of dataset from any position."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from kerasx.data._feed import Feed
from kerasx.data._reading import Position
from kerasx.data._sources.base import Key, Source, Stream
from kerasx.data._sources.drawn import DrawnSource
from kerasx.data._sources.py_dataset import PyDatasetSource
from kerasx.data._sources.tf_data import TFDataSource
from kerasx.data._sources.torch_loader import DataLoaderSource

__all__ = ["Source", "adapt", "is_data_loader", "is_tf_dataset"]


def adapt(source: Any, shuffle: bool, trained: Callable[[], Position | None]) -> Source:
    """Wraps data in a `Source`. `trained` tells how far training has come, while there is any."""
    if isinstance(source, Source):
        return source
    if isinstance(source, keras.utils.PyDataset) and not isinstance(source, Feed):
        return PyDatasetSource(source, shuffle)
    is_function = callable(source) and not isinstance(source, Iterable)
    if is_function:
        return FunctionSource(source, lambda made: adapt(made, shuffle, lambda: None))
    if shuffle:
        raise ValueError(
            "`shuffle=True` is for a PyDataset; any other source does its own shuffling. "
            f"Received: source of type {type(source).__name__}"
        )
    if isinstance(source, Feed):
        return FeedSource(source)
    if is_tf_dataset(source):
        return TFDataSource(source, trained)
    if is_data_loader(source):
        return DataLoaderSource(source)
    if _is_instance(source, "grain", "MapDataset"):
        return GrainSource(source)
    is_arrays = hasattr(source, "shape") or isinstance(source, tuple | dict)
    if is_arrays or isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            "`source` must be a tf.data dataset, a PyDataset, a Grain dataset, a DataLoader, "
            "another iterable of batches, or a function from the epoch to one of them. Arrays go "
            f"in `kerasx.data.Batches`. Received: source of type {type(source).__name__}"
        )
    return Stream(source)


def is_tf_dataset(value: object) -> bool:
    return _is_instance(value, "tensorflow", "data", "Dataset")


def is_data_loader(value: object) -> bool:
    return _is_instance(value, "torch", "utils", "data", "DataLoader")


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Like `isinstance`, but imports nothing: whoever has the object has imported its package."""
    kind: Any = sys.modules.get(module)
    for name in names:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(value, kind)


class FeedSource(Source):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def length(self, number: int, seed: Key) -> int | None:
        return self._feed.pass_length(number)

    def read(self, number: int, start: int, seed: Key) -> Iterator[Any]:
        return self._feed.read_pass(number, start)

    def identity(self, number: int, seed: Key) -> dict[str, Any]:
        return {**self._feed.identity(), **super().identity(number, seed)}


class GrainSource(Source):
    jumps = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def length(self, number: int, seed: Key) -> int | None:
        return None if len(self._dataset) == sys.maxsize else len(self._dataset)

    def read(self, number: int, start: int, seed: Key) -> Iterator[Any]:
        batches = iter(self._dataset[start:].to_iter_dataset(allow_nones=True))
        for batch in batches:
            if batch is None:
                raise ValueError(
                    "A filtered Grain MapDataset has no length. Call its `to_iter_dataset()`."
                )
            yield batch


class FunctionSource(DrawnSource):
    """A source whose function makes new data for each pass."""

    def __init__(self, function: Callable[[int], Any], adapt: Callable[[Any], Source]) -> None:
        super().__init__(function, adapt)
        self._lengths: dict[int, int | None] = {}

    def length(self, number: int, seed: Key) -> int | None:
        if number not in self._lengths:
            source = self.draw(number, seed)
            self._lengths[number] = source.length(_own_pass(source, number), (*seed, number))
        return self._lengths[number]

    def read(self, number: int, start: int, seed: Key) -> Iterator[Any]:
        source = self.draw(number, seed, again=self.is_spent)
        self.is_spent = True
        self._lengths[number] = source.length(_own_pass(source, number), (*seed, number))
        return source.read(_own_pass(source, number), start, (*seed, number))


def _own_pass(made: Source, number: int) -> int:
    """Returns which of its own passes to read from a newly made source.

    An object that was made for a pass has no earlier ones to catch up on.
    """
    return 0 if made.remembers_passes else number
