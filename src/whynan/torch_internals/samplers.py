"""Following which data set indices a DataLoader's batches are made of."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from whynan.torch_internals.patching import Function, Patches

Indices = list[Any] | None
Advance = Callable[[], tuple[Any, Indices]]
_STARTING = threading.Lock()


class Drawn(list[Any]):
    """The data set indices of one batch."""

    def __init__(self, indices: Iterable[Any], fetcher: _MapDatasetFetcher) -> None:
        super().__init__(indices)
        self._fetcher = fetcher

    def load(self) -> Any:
        """Fetch and collate the batch again, in this process."""
        return self._fetcher.fetch(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # without the data set


def with_indices(start: Callable[[], Iterator[Any]]) -> Iterator[tuple[Any, Indices]]:
    """Each batch of the iterator that `start` makes, with its indices if they come from a DataLoader."""
    with _drawing() as drawn:
        batches = source = start()
        first = []
        if _is_accelerates(batches):  # it starts the DataLoader at its own first batch
            first = list(itertools.islice(batches, 1))
            source = drawn[0][0] if drawn else source
    pending = _follow(source, drawn)
    every = itertools.chain(iter(first), batches)  # a spent iterator lets go of its list
    return ((batch, pending.popleft() if pending else None) for batch in every)


def intercept_batches(patches: Patches, fetch: Callable[[Any, Advance], Any]) -> None:
    """Have every DataLoader's iterator answer `next` with `fetch(iterator, advance)`."""
    trails: WeakKeyDictionary[Any, deque[Any]] = WeakKeyDictionary()

    def starting(start: Function) -> Function:
        def wrapper(loader: Any) -> Any:
            with _drawing() as drawn:
                iterator = start(loader)
            if isinstance(iterator, _BaseDataLoaderIter):
                trails[iterator] = _follow(iterator, drawn)
            return iterator

        return wrapper

    def advancing(next_batch: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            def advance() -> tuple[Any, Indices]:
                pending = trails.get(iterator)
                try:
                    batch = next_batch(iterator)
                finally:  # a batch that fails to load uses up its indices too
                    indices = pending.popleft() if pending else None
                return batch, indices

            return fetch(iterator, advance)

        return wrapper

    patches.wrap(DataLoader, "__iter__", starting)
    patches.wrap(_BaseDataLoaderIter, "__next__", advancing)


@contextlib.contextmanager
def _drawing() -> Iterator[list[tuple[Any, Any]]]:
    """Collect (iterator, indices) while a loader starts, since workers get their first indices at once."""
    drawn: list[tuple[Any, Any]] = []

    def noting(next_index: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            indices = next_index(iterator)
            drawn.append((iterator, indices))
            return indices

        return wrapper

    patches = Patches()
    with _STARTING:  # patches are not made for threads
        patches.wrap(_BaseDataLoaderIter, "_next_index", noting)
    try:
        yield drawn
    finally:
        with _STARTING:
            patches.undo()


def _follow(iterator: Any, drawn: list[tuple[Any, Any]]) -> deque[Any]:
    """A queue that will hold the indices of each batch to come. It stays empty where there are none."""
    pending: deque[Any] = deque()
    if isinstance(iterator, _BaseDataLoaderIter) and _has_rows_in_order(iterator):
        fetcher = _MapDatasetFetcher(iterator._dataset, True, cast(Any, iterator)._collate_fn, False)
        pending.extend(_kept(indices, fetcher) for owner, indices in drawn if owner is iterator)
        iterator._sampler_iter = _copying(iterator._sampler_iter, pending, fetcher)
    return pending


def _is_accelerates(batches: Any) -> bool:
    """Whether this is a prepared loader's iterator, and hands on each batch of the DataLoader inside."""
    if not (inspect.isgenerator(batches) and batches.gi_code.co_qualname == "DataLoaderShard.__iter__"):
        return False
    unstarted = inspect.getgeneratorstate(batches) == inspect.GEN_CREATED
    return unstarted and inspect.getgeneratorlocals(batches)["self"].skip_batches == 0


def _has_rows_in_order(batches: Any) -> bool:
    is_indexed = not isinstance(batches._dataset, IterableDataset)
    return is_indexed and batches._auto_collation and getattr(batches, "_in_order", True)


def _copying(sampler: Iterator[Any], pending: deque[Any], fetcher: _MapDatasetFetcher) -> Iterator[Any]:
    for indices in sampler:
        pending.append(_kept(indices, fetcher))
        yield indices


def _kept(indices: Any, fetcher: _MapDatasetFetcher) -> Drawn | None:
    """None where a batch sampler yields an iterator, which reading would use up."""
    if isinstance(indices, Tensor | np.ndarray):
        indices = indices.tolist()
    return Drawn(indices, fetcher) if isinstance(indices, list | tuple | range) else None
