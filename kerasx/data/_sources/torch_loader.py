"""A PyTorch `DataLoader` as a source."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from kerasx import _generators
from kerasx.data._sources.base import Key, Source, replay, seeded_iterator


class DataLoaderSource(Source):
    def __init__(self, loader: Any) -> None:
        import torch

        self._loader = loader
        self._is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        inner = getattr(self._sampler, "sampler", None)
        self._parts = [loader, self._sampler, inner]
        generators = filter(None, (getattr(part, "generator", None) for part in self._parts))
        self._generators = {each: each.initial_seed() for each in generators}

    def length(self, number: int, seed: Key) -> int | None:
        # For an iterable dataset with workers, `len(loader)` is only an estimate.
        if self._is_iterable:
            return None
        try:
            return len(self._sampler)
        except TypeError:
            return None

    def read(self, number: int, start: int, seed: Key) -> Iterator[Any]:
        import torch

        loader, key = self._loader, (*seed, number)
        for generator, initial_seed in self._generators.items():
            generator.manual_seed(_generators.derive_seed((initial_seed, number)))
        for part in (*self._parts, loader.dataset):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(number)
        if self.length(number, seed) is None:
            loader = copy.copy(loader)
            # Workers that stay would carry their generators from pass to pass.
            vars(loader)["persistent_workers"] = False
            return replay(seeded_iterator(loader, key), start)
        with _generators.seeded(key):
            plan = list(self._sampler)
        options = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        return iter(
            torch.utils.data.DataLoader(
                _PlannedBatches(loader.dataset, loader.collate_fn, plan, loader.batch_sampler, key),
                batch_size=None,
                sampler=range(start, len(plan)),
                collate_fn=_unchanged,
                generator=torch.Generator(),  # Or it would draw from the one that dropout uses.
                multiprocessing_context=loader.multiprocessing_context,
                **{name: getattr(loader, name) for name in options},
            )
        )


class _PlannedBatches:
    """A pass as a dataset of batches, so that it can start anywhere and needs no given worker."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], plan: list[Any], batched: Any, key: Key
    ) -> None:
        self.dataset, self._collate, self._plan, self._key = dataset, collate, plan, key
        self._is_batched = batched is not None

    def __getitem__(self, index: int) -> Any:
        rows = self._plan[index]
        with _generators.seeded((*self._key, index)):
            if not self._is_batched:
                return self._collate(self.dataset[rows])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(rows))
            return self._collate([self.dataset[row] for row in rows])


def _unchanged(batch: Any) -> Any:
    return batch
