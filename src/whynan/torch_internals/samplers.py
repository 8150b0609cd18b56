"""Reading from a DataLoader's internals which dataset indices its batches are made of."""

from __future__ import annotations

import inspect
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, Subset
from torch.utils.data._utils import worker
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

Indices = list[Any] | None
"""The dataset index of each row of a batch, or None where they are not known."""
Draws = list[tuple[Any, Any]]
"""What samplers have yielded: pairs of a DataLoader's iterator and the indices of one batch."""

run_worker_loop = worker._worker_loop


class BatchIndices(list[Any]):
    """The dataset indices of one batch, which can load that batch again."""

    def __init__(self, indices: Iterable[Any], fetcher: _MapDatasetFetcher) -> None:
        self._asked = list(indices)
        super().__init__(_in_whole_dataset(fetcher.dataset, self._asked))
        self._fetcher = fetcher
        self.random: Any = None
        """The random state from before the batch was fetched, if anyone has kept it."""

    def load(self) -> Any:
        """Fetch and collate the batch again, in this process."""
        return self._fetcher.fetch(list(self._asked))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A pickle leaves the dataset out.


def fetched_indices(fetcher: Any, indices: Any) -> Indices:
    """Return the indices of the batch that `fetcher.fetch(indices)` makes."""
    has_rows = isinstance(fetcher, _MapDatasetFetcher) and fetcher.auto_collation
    return _in_whole_dataset(fetcher.dataset, list(indices)) if has_rows else None


def _in_whole_dataset(dataset: Any, indices: list[Any]) -> list[Any]:
    """Translate indices through each Subset, since a position in a random split means nothing to the user."""
    while isinstance(dataset, Subset) and all(isinstance(index, int) for index in indices):
        # A subclass may be longer than its `indices`, as one that goes through them several times is.
        if not all(0 <= index < len(dataset.indices) for index in indices):
            break
        indices = [dataset.indices[index] for index in indices]
        indices = [index.tolist() if isinstance(index, Tensor | np.generic) else index for index in indices]
        dataset = dataset.dataset
    return indices


class IndexLog:
    """The latest indices that one iterator has drawn. It takes the place of its `_next_index` method.

    The sampler's own iterator is left in place, because a resumable loader saves its state.
    """

    def __init__(self, iterator: Any) -> None:
        self.count = 0
        self._iterator: Any = weakref.ref(iterator)  # Its workers stop when it is freed.
        self._fetcher = _MapDatasetFetcher(iterator._dataset, True, iterator._collate_fn, False)
        prefetched = iterator._num_workers * getattr(iterator, "_prefetch_factor", 0)
        self._recent: deque[Indices] = deque(maxlen=prefetched + 2)  # A wrapper may read one ahead.

    @classmethod
    def of(cls, iterator: Any, earlier: Draws) -> IndexLog | None:
        """Return the iterator's log, or None if its batches have no indices. A new log takes in `earlier`."""
        if not (isinstance(iterator, _BaseDataLoaderIter) and _has_rows_in_order(iterator)):
            return None
        if "_next_index" not in vars(iterator):
            vars(iterator)["_next_index"] = new = cls(iterator)
            for owner, indices in earlier:
                if owner is iterator:
                    new._add(indices)
        log = vars(iterator)["_next_index"]
        return log if isinstance(log, cls) else None

    def __call__(self) -> Any:
        iterator = self._iterator()
        self._add(indices := type(iterator)._next_index(iterator))
        return indices

    def _add(self, indices: Any) -> None:
        if isinstance(indices, Tensor | np.ndarray):
            indices = indices.tolist()
        # A batch sampler may yield an iterator, which reading would use up.
        is_listed = isinstance(indices, list | tuple | range)
        self._recent.append(BatchIndices(indices, self._fetcher) if is_listed else None)
        self.count += 1

    def of_draw(self, number: int) -> Indices:
        age = self.count - number
        return self._recent[-age] if 0 < age <= len(self._recent) else None

    def of_last_batch(self) -> Indices:
        """Return the indices of the batch just delivered. Workers have been given later ones already."""
        iterator = self._iterator()
        with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        return self.of_draw(self.count - 1 - with_workers)


def fetches_here(iterator: Any) -> bool:
    """Return whether a DataLoader's iterator calls the dataset in this process."""
    return not getattr(iterator, "_num_workers", 0)


def is_unstarted_accelerate_loader(batches: Any) -> bool:
    """Return whether this is a fresh iterator of a prepared loader that hands on every batch inside it."""
    if not (inspect.isgenerator(batches) and batches.gi_code.co_qualname == "DataLoaderShard.__iter__"):
        return False
    unstarted = inspect.getgeneratorstate(batches) == inspect.GEN_CREATED
    return unstarted and inspect.getgeneratorlocals(batches)["self"].skip_batches == 0


def _has_rows_in_order(batches: Any) -> bool:
    is_indexed = not isinstance(batches._dataset, IterableDataset)
    return is_indexed and batches._auto_collation and getattr(batches, "_in_order", True)
