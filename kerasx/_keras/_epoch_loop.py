"""Keras's loop over the batches of an epoch: its `EpochIterator`, and the adapter in that."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from kerasx._keras._checks import Undo, assign, checked, require, shadow
from kerasx._keras._versions import (
    JAX_STACKS_BATCHES,
    RELEASE,
    numbers_last_batch,
    shuffles_by_epoch,
)

# An `Execution` is one call of the train function: the numbers of its batches, and then the
# iterator that has them.
Execution = tuple[Any, ...]
Epoch = Iterator[Execution]


def is_endless(x: Any, y: Any, sample_weight: Any) -> bool:
    """Whether data is known to have no end. Raises if `evaluate` wouldn't take it."""
    data_adapters.get_data_adapter(x, y, sample_weight)
    return hasattr(x, "cardinality") and int(x.cardinality()) == -1


def numpy_batches(dataset: Any) -> Iterator[Any]:
    return iter(data_adapters.get_data_adapter(dataset).get_numpy_iterator())


def map_parts(function: Callable[[Any], Any], batch: Any) -> Any:
    """Maps the arrays of a batch. A part that is None stays None."""
    return keras.tree.map_structure(lambda part: None if part is None else function(part), batch)


def is_served(adapter: Any) -> bool:
    return "_get_iterator" in vars(adapter)


class EpochLoop:
    """The loop over `source`, which is what the script passed as `x`."""

    def __init__(self, iterator: Any, source: Any) -> None:
        require(iterator, "_current_iterator", "_epoch_iterator", "_steps_seen")
        self.iterator, self.source = iterator, source
        self.adapter = iterator.data_adapter
        self._backend = keras.backend.backend()
        self.steps_per_epoch: int | None = iterator.steps_per_epoch
        self.steps_per_execution: int = iterator.steps_per_execution
        self.is_arrays = isinstance(self.adapter, ArrayDataAdapter)
        self.is_generator = isinstance(self.adapter, GeneratorDataAdapter)
        is_py_dataset = isinstance(self.adapter, PyDatasetAdapter)
        self._workers: Any = self.adapter.enqueuer if is_py_dataset else None

    # The kind and size of the data

    @property
    def length(self) -> int | None:
        return self.iterator.num_batches

    @property
    def is_served(self) -> bool:
        return is_served(self.adapter)

    @property
    def has_workers(self) -> bool:
        return self._workers is not None

    @property
    @checked
    def can_seek(self) -> bool:
        """Whether the data is arrays that can be skipped unread, and so have a certain order."""
        if not self.is_arrays or self._backend == "torch":
            return self.is_arrays
        if not shuffles_by_epoch(self.adapter):
            return False  # Older Keras releases read ahead, and shuffle only when a batch is read.
        # A dataset that TensorFlow has spread over devices can't skip.
        return self._backend == "jax" or hasattr(self.iterator._distributed_dataset, "skip")

    @checked
    def sizes(self) -> dict[str, Any]:
        """What the number of a batch depends on, by the names that a script has for it."""
        is_unknown = self.adapter.batch_size is None
        return {
            "number of rows": self.adapter._num_samples if self.is_arrays else None,
            "`batch_size`": None if is_unknown else int(self.adapter.batch_size),
            "number of batches": self.adapter.num_batches,
            "`steps_per_epoch`": self.steps_per_epoch,
            "`steps_per_execution`": self.steps_per_execution,
            "shuffle": self._kind_of_shuffle(),
        }

    def _kind_of_shuffle(self) -> str:
        is_shuffled = self.is_arrays and self.adapter._shuffle
        if isinstance(self.adapter, PyDatasetAdapter):
            is_shuffled = self.adapter.shuffle and self.adapter.num_batches
        if not is_shuffled:
            return "off"
        return f"that of Keras {'since' if shuffles_by_epoch(self.adapter) else 'before'} 3.16"

    @property
    def reads_ahead(self) -> bool:
        """Whether the loop itself takes batches from the adapter before they are wanted."""
        if self._backend != "jax":
            return False
        import jax

        return jax.default_backend() != "cpu" or not JAX_STACKS_BATCHES

    def reads_ahead_as(self, release: str) -> bool:
        """Returns whether the loop reads as far ahead as it does in that release of Keras.

        JAX's loop reads ahead by a number of batches that differs between releases.
        """
        return self._backend != "jax" or release == RELEASE

    @checked
    def first_batches(self) -> list[Any]:
        """The batches that Keras has taken from a generator to inspect the data."""
        return self.adapter._first_batches

    @checked
    def element_spec(self) -> Any:
        """On TensorFlow, the specs of a batch."""
        return self.iterator._distributed_dataset.element_spec

    # The position in the data

    @checked
    def counters(self) -> dict[str, Any]:
        """The adapter's count of epochs, which seeds its shuffle, and the length as last seen."""
        epoch = getattr(self.adapter, "_epoch", None)
        return {"epoch": epoch, "length": self.iterator._num_batches}

    def set_counters(self, epoch: int | None, length: int | None) -> None:
        assign(self.iterator, "_num_batches", length)
        if epoch is not None and hasattr(self.adapter, "_epoch"):
            self.adapter._epoch = epoch

    @property
    def is_within_pass(self) -> bool:
        """Whether the next epoch goes on with an iterator that has been read from."""
        is_open = self.iterator._current_iterator is not None
        return bool(self.steps_per_epoch and is_open and self.iterator._steps_seen)

    @property
    def batches_given(self) -> int:
        """How many the pass has given, with those of an execution that is under way."""
        return self.iterator._steps_seen

    @property
    def leftovers(self) -> int:
        """How many batches that the workers made for the last epoch the next one starts with."""
        return self._workers.ready_queue.qsize() if self.has_workers else 0

    @property
    def has_leftovers(self) -> bool:
        return bool(self.leftovers)

    # Changing Keras's loop

    @checked
    def wrap_epochs(self, wrap: Callable[[Callable[[], Epoch]], Epoch]) -> Undo:
        """Has `wrap` give each epoch's executions. Its argument begins the unwrapped epoch."""
        begin = self.iterator._enumerate_iterator
        return shadow(self.iterator, "_enumerate_iterator", lambda: wrap(begin))

    @checked
    def before_opening(self, hook: Callable[[], None]) -> Undo:
        get_iterator = self.iterator._get_iterator

        def hooked() -> Any:
            hook()
            return get_iterator()

        return shadow(self.iterator, "_get_iterator", hooked)

    def guard(self, guard: contextlib.AbstractContextManager[Any]) -> Undo:
        """Runs the loop in `guard`: on PyTorch the reading of batches, elsewhere all the steps."""
        catch = self.iterator.catch_stop_iteration

        @contextlib.contextmanager
        def guarded() -> Iterator[None]:
            with guard, catch():
                yield

        return shadow(self.iterator, "catch_stop_iteration", guarded)

    def serve(self, batches: Callable[[], Iterator[Any]], epochs: Callable[[], Epoch]) -> None:
        """Lets a `PyDataset` decide which batches come, and when an epoch ends."""
        require(self.adapter, "_standardize_batch")
        # Keras's method is kept because it applies `class_weight`.
        standardize = self.adapter._standardize_batch
        shadow(self.adapter, "_get_iterator", lambda: map(standardize, batches()))
        shadow(self.iterator, "_enumerate_iterator", epochs)

    def before_reset(self, hook: Callable[[], None]) -> None:
        """Calls `hook` before each reset: after Keras inspects the data, and before evaluations."""
        reset = self.iterator.reset

        def hooked() -> None:
            hook()
            reset()

        shadow(self.iterator, "reset", hooked)

    def execution(self, first: int, batches: Iterator[Any]) -> Execution:
        last = first + self.steps_per_execution - 1
        return (first, last, batches) if numbers_last_batch() else (first, batches)

    @contextlib.contextmanager
    def watching(self, execution: Execution, see: Callable[[Any], None]) -> Iterator[Execution]:
        """Shows `see` what the execution reads, unless a graph reads it for several devices."""
        *numbers, batches = execution

        def seen(batch: Any) -> Any:
            see(batch)
            return batch

        if self._backend != "tensorflow":
            yield (*numbers, map(seen, batches))
            return
        import tensorflow as tf

        if isinstance(batches, tf.data.Iterator):
            # A graph may do the reading, so the batches are read here and handed on.
            taken = list(map(seen, itertools.islice(batches, self.steps_per_execution)))
            yield (*numbers, _tf_iterator(taken, batches.element_spec)) if taken else execution
            return
        get_next = batches.get_next_as_optional

        def watched() -> Any:
            if (optional := get_next()).has_value():
                see(optional.get_value())
            return optional

        undo = shadow(batches, "get_next_as_optional", watched)
        try:
            yield execution
        finally:
            undo()

    # Running the loop without a model

    def own_epoch(self) -> Epoch:
        """Keras's epoch, without what has been wrapped around it."""
        return type(self.iterator)._enumerate_iterator(self.iterator)

    def begin_epoch(self) -> None:
        self.adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self.adapter.on_epoch_end()

    @checked
    def open(self) -> Iterator[Any]:
        return iter(self.iterator._get_iterator())

    def open_ahead(self, batches: int = 0) -> None:
        """Opens the next epoch's iterator, which counts as having given so many batches."""
        self.iterator._current_iterator, self.iterator._steps_seen = self.open(), batches

    @property
    def opened(self) -> Iterator[Any]:
        return self.iterator._current_iterator

    def release(self) -> None:
        """Drops the open iterators.

        If one is left to the garbage collector, TensorFlow prints an error or hangs at the exit,
        and a `DataLoader` waits for seconds for workers that it can no longer reach.
        """
        is_tf_data = self._backend == "tensorflow" or hasattr(self.source, "element_spec")
        if is_tf_data or hasattr(self.adapter, "_dataloader"):
            self.iterator._current_iterator = self.iterator._epoch_iterator = None

    def reset(self) -> None:
        self.iterator.reset()

    def drop_iterator(self) -> None:
        self.iterator._current_iterator = None

    def drop_leftovers(self) -> None:
        while self.has_leftovers:
            self._workers.ready_queue.get()

    def read(self, epoch: Epoch, executions: int | None, tick: Callable[[], None]) -> None:
        """Reads an epoch's batches as `fit` does, and calls `tick` after each execution's."""
        self.iterator._epoch_iterator = epoch
        # A `for` over the loop itself would begin another epoch.
        steps = iter(lambda: next(self.iterator, None), None)
        with self.iterator.catch_stop_iteration():
            for *_, batches in itertools.islice(steps, executions):
                if self._backend == "jax":
                    next(batches)
                    _drop(batches, 0 if JAX_STACKS_BATCHES else self.steps_per_execution - 1)
                elif self._backend == "tensorflow":
                    if not batches.get_next_as_optional().has_value():
                        raise StopIteration
                    _drop(batches, self.steps_per_execution - 1)
                tick()

    @contextlib.contextmanager
    def seeking(self, total: int) -> Iterator[Callable[[Execution], None]]:
        """Yields a function that skips an execution without gathering its rows. Needs `can_seek`.

        An iterator must be opened in here, and `total` of its executions be passed.
        """
        count = self.steps_per_execution
        with contextlib.ExitStack() as stack:
            if self._backend == "torch":
                yield lambda execution: _pass_indices(execution[-1], count)
            elif self._backend == "jax":
                yield stack.enter_context(self._seeking_on_jax(count))
            else:
                rest = self.iterator._distributed_dataset.skip(total * count)
                stack.callback(shadow(self.iterator, "_distributed_dataset", rest))
                yield lambda execution: None

    @contextlib.contextmanager
    def _seeking_on_jax(self, count: int) -> Iterator[Callable[[Execution], None]]:
        require(self.adapter, "_get_iterator")
        get_batches, opened = self.adapter._get_iterator, []

        def lazily(gather: Callable[..., Any], inputs: Any) -> Iterator[Any]:
            # Keras deals out the indices for a stand-in, and only wanted rows are gathered.
            opened.append(get_batches(lambda _, indices: indices, 0))
            gatherers = (functools.partial(gather, indices=rows) for rows in opened[-1])
            return (map_parts(each, inputs) for each in gatherers)

        undo = shadow(self.adapter, "_get_iterator", lazily)
        try:
            yield lambda _: _drop(opened[-1], count)
        finally:
            undo()


def _tf_iterator(batches: list[Any], spec: Any) -> Any:
    """Returns an iterator over `batches`. It has the original's `spec`, to cause no new trace."""
    import tensorflow as tf

    variants = (tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(n)) for n in batches)
    datasets = (tf.data.experimental.from_variant(each, spec) for each in variants)
    return iter(functools.reduce(tf.data.Dataset.concatenate, datasets))


def _pass_indices(loader_iterator: Any, count: int) -> None:
    require(loader_iterator, "_sampler_iter")
    _drop(loader_iterator._sampler_iter, count)


def _drop(items: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)
