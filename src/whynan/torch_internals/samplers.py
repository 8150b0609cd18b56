"""Following which dataset indices a DataLoader's batches are made of."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from whynan.torch_internals.patching import Function, Patches

Indices = list[Any] | None
Advance = Callable[[], tuple[Any, Indices]]
_STARTING = threading.Lock()


class Drawn(list[Any]):
    """The dataset indices of one batch."""

    def __init__(self, indices: Iterable[Any], fetcher: _MapDatasetFetcher) -> None:
        self._asked = list(indices)
        super().__init__(in_whole_data_set(fetcher.dataset, self._asked))
        self._fetcher = fetcher

    def load(self) -> Any:
        """Fetch and collate the batch again, in this process."""
        return self._fetcher.fetch(list(self._asked))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # without the dataset


def in_whole_data_set(data_set: Any, indices: list[Any]) -> list[Any]:
    """A sample's place in a random split means nothing to the user, so look through each Subset."""
    while isinstance(data_set, Subset) and all(isinstance(index, int) for index in indices):
        if not all(0 <= index < len(data_set.indices) for index in indices):  # a subclass that repeats itself
            break
        indices = [data_set.indices[index] for index in indices]
        indices = [index.tolist() if isinstance(index, Tensor | np.generic) else index for index in indices]
        data_set = data_set.dataset
    return indices


def with_indices(start: Callable[[], Iterator[Any]]) -> Iterator[tuple[Any, Indices]]:
    """Each batch of the iterator that `start` makes, with its indices if they come from a DataLoader."""
    with _drawing() as drawn:
        batches = source = start()
        first = []
        if _is_accelerates(batches):  # it starts the DataLoader at its own first batch
            first = list(itertools.islice(batches, 1))
            source = drawn[0][0] if drawn else source
    trail = _follow(source, drawn)
    every = itertools.chain(iter(first), batches)  # a spent iterator lets go of its list
    if trail is None:
        return ((batch, None) for batch in every)
    if source is batches:
        return ((batch, trail.of_last_batch()) for batch in every)
    # Accelerate reads ahead, so its batches are counted off from the first draw.
    earlier = trail.count - sum(owner is source for owner, _ in drawn)
    return ((batch, trail.of_draw(number)) for number, batch in enumerate(every, earlier))


def intercept_batches(patches: Patches, fetch: Callable[[Any, Advance], Any]) -> None:
    """Have every DataLoader's iterator answer `next` with `fetch(iterator, advance)`."""

    def starting(start: Function) -> Function:
        def wrapper(loader: Any) -> Any:
            with _drawing() as drawn:
                iterator = start(loader)
            _follow(iterator, drawn)
            return iterator

        return wrapper

    def advancing(next_batch: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            def advance() -> tuple[Any, Indices]:
                trail = _follow(iterator, [])
                return next_batch(iterator), trail.of_last_batch() if trail else None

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


class _Trail:
    """Stands in for an iterator's `_next_index`, and remembers the latest draws.

    The sampler's own iterator stays in place, since a resumable loader saves its state.
    """

    def __init__(self, iterator: Any) -> None:
        self.count = 0
        self._iterator: Any = weakref.ref(iterator)  # its workers stop when it is freed
        self._fetcher = _MapDatasetFetcher(iterator._dataset, True, iterator._collate_fn, False)
        prefetched = iterator._num_workers * getattr(iterator, "_prefetch_factor", 0)
        self._recent: deque[Indices] = deque(maxlen=prefetched + 2)  # a wrapper may read one ahead

    def __call__(self) -> Any:
        iterator = self._iterator()
        self.note(indices := type(iterator)._next_index(iterator))
        return indices

    def note(self, indices: Any) -> None:
        self._recent.append(_kept(indices, self._fetcher))
        self.count += 1

    def of_draw(self, number: int) -> Indices:
        age = self.count - number
        return self._recent[-age] if 0 < age <= len(self._recent) else None

    def of_last_batch(self) -> Indices:
        iterator = self._iterator()
        with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        return self.of_draw(self.count - 1 - with_workers)


def _follow(iterator: Any, drawn: list[tuple[Any, Any]]) -> _Trail | None:
    """The iterator's trail, begun with `drawn` if it is new. None where its batches have no indices."""
    if not (isinstance(iterator, _BaseDataLoaderIter) and _has_rows_in_order(iterator)):
        return None
    if "_next_index" not in vars(iterator):
        vars(iterator)["_next_index"] = begun = _Trail(iterator)
        for owner, indices in drawn:
            if owner is iterator:
                begun.note(indices)
    trail = vars(iterator)["_next_index"]
    return trail if isinstance(trail, _Trail) else None


def _is_accelerates(batches: Any) -> bool:
    """Whether this is a prepared loader's iterator, and hands on each batch of the DataLoader inside."""
    if not (inspect.isgenerator(batches) and batches.gi_code.co_qualname == "DataLoaderShard.__iter__"):
        return False
    unstarted = inspect.getgeneratorstate(batches) == inspect.GEN_CREATED
    return unstarted and inspect.getgeneratorlocals(batches)["self"].skip_batches == 0


def _has_rows_in_order(batches: Any) -> bool:
    is_indexed = not isinstance(batches._dataset, IterableDataset)
    return is_indexed and batches._auto_collation and getattr(batches, "_in_order", True)


def _kept(indices: Any, fetcher: _MapDatasetFetcher) -> Drawn | None:
    """None where a batch sampler yields an iterator, which reading would use up."""
    if isinstance(indices, Tensor | np.ndarray):
        indices = indices.tolist()
    return Drawn(indices, fetcher) if isinstance(indices, list | tuple | range) else None
