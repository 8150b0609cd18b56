"""Which dataset samples the rows of a tensor are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from whynan.results.finding import Samples
from whynan.torch_internals.tensors import readable
from whynan.tracing.origins import Batch
from whynan.tracing.tape import Tape

MAX_ROWS = 8
MAX_ITEMS = 256
DEEPEST = 4
RECENT_CALLS = 64


class Batches:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._delivered: WeakKeyDictionary[UntypedStorage, Batch] = WeakKeyDictionary()

    def register(self, tensor: Tensor, batch: Batch) -> None:
        values = readable(tensor)
        if values is not None and values.dim() and len(values) == batch.size:
            self._delivered[values.untyped_storage()] = batch

    def identify(self, tensors: list[Tensor], clock: int) -> Batch | None:
        """The one batch that these tensors are, or were made from row for row. Loaders may run ahead."""
        if not self._delivered:
            return None
        recent = self._tape.ancestors(tensors, clock, clock - RECENT_CALLS)
        if all(call.op.pointwise or call.op.name in ("clone", "_pin_memory") for call in recent):
            tensors = [*tensors, *(tensor for call in recent for tensor in call.inputs())]
        dense = (values for values in map(readable, tensors) if values is not None and values.dim())
        found = {b for t in dense if (b := self._delivered.get(t.untyped_storage())) and len(t) == b.size}
        return found.pop() if len(found) == 1 else None


def guilty_samples(bad: Tensor, batch: Batch | None) -> Samples | None:
    """The rows of a mask that have a bad element, if its rows are the batch's and some are clean."""
    if batch is None or not bad.dim() or len(bad) != batch.size:
        return None
    rows = bad.reshape(batch.size, -1).any(1).nonzero().flatten().tolist()
    if len(rows) == batch.size and not (batch.size == 1 and batch.indices):
        return None
    shown = tuple(rows[:MAX_ROWS])
    return Samples(len(rows), shown, tuple(batch.indices[row] for row in shown) if batch.indices else ())


def tensors_in(batch: Any, depth: int = DEEPEST, most: int | None = MAX_ITEMS) -> Iterator[Tensor]:
    """The tensors in a batch of any structure."""
    if isinstance(batch, Tensor):
        yield batch
    elif depth:
        items: Iterable[Any]
        if isinstance(batch, Mapping):
            items = batch.values()
        else:
            items = batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
        for item in itertools.islice(items, most):
            yield from tensors_in(item, depth - 1, most)
