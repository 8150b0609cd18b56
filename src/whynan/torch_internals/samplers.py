"""Following which data set indices a DataLoader's batches are made of."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from whynan.torch_internals.patching import Function, Patches


def with_indices(start: Callable[[], Iterator[Any]]) -> Iterator[tuple[Any, list[Any] | None]]:
    """Each batch of the iterator that `start` makes, with its indices if that is a DataLoader's own."""
    drawn: list[tuple[int, Any]] = []

    def noting(next_index: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            drawn.append((id(iterator), next_index(iterator)))
            return drawn[-1][1]

        return wrapper

    patches = Patches()
    patches.wrap(_BaseDataLoaderIter, "_next_index", noting)  # workers get their first indices at once
    try:
        batches = start()
    finally:
        patches.undo()
    if not isinstance(batches, _BaseDataLoaderIter) or not _has_rows_in_order(batches):
        return ((batch, None) for batch in batches)
    pending = deque(indices for owner, indices in drawn if owner == id(batches))
    batches._sampler_iter = _copying(batches._sampler_iter, pending)
    return ((batch, pending.popleft() if pending else None) for batch in batches)


def _has_rows_in_order(batches: Any) -> bool:
    is_indexed = not isinstance(batches._dataset, IterableDataset)
    return is_indexed and batches._auto_collation and getattr(batches, "_in_order", True)


def _copying(sampler: Iterator[Any], pending: deque[Any]) -> Iterator[Any]:
    for indices in sampler:
        pending.append(indices)
        yield indices
