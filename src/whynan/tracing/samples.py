"""Which samples of the dataset the rows of a tensor are."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, UntypedStorage

from whynan.results.finding import Samples
from whynan.torch_internals.samplers import Indices
from whynan.torch_internals.tensors import readable
from whynan.tracing.tape import Tape
from whynan.weak_maps import WeakMap

MAX_ROWS = 8
RECENT_CALLS = 64


class Batch(NamedTuple):
    """The number of rows in a batch, and their dataset indices if a DataLoader made it."""

    size: int
    indices: tuple[str, ...] = ()

    @classmethod
    def of(cls, indices: Indices) -> Batch | None:
        return cls(len(indices), tuple(map(str, indices))) if indices else None


class DeliveredBatches:
    """Remembers which tensors a DataLoader delivered, so that those made from them can be recognised."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._delivered: WeakMap[UntypedStorage, Batch] = WeakMap()

    def register(self, tensor: Tensor, batch: Batch) -> None:
        values = readable(tensor)
        if values is not None and values.dim() and len(values) == batch.size:
            self._delivered[values.untyped_storage()] = batch

    def identify(self, tensors: list[Tensor], clock: int) -> Batch | None:
        """Return the one batch that these tensors are, or were made from row for row.

        The latest batch would not do, because a prefetcher runs ahead of the loop.
        """
        if not self._delivered:
            return None
        recent = self._tape.ancestors(tensors, clock, clock - RECENT_CALLS)
        if all(call.op.pointwise or call.op.name in ("clone", "_pin_memory") for call in recent):
            tensors = [*tensors, *(tensor for call in recent for tensor in call.inputs())]
        dense = (values for values in map(readable, tensors) if values is not None and values.dim())
        found = {b for t in dense if (b := self._delivered.get(t.untyped_storage())) and len(t) == b.size}
        return found.pop() if len(found) == 1 else None


def bad_samples(bad: Tensor, batch: Batch | None) -> Samples | None:
    """Return the rows in which the mask `bad` is set, if its rows are the batch's and some are clean."""
    if batch is None or not bad.dim() or len(bad) != batch.size:
        return None
    rows = bad.reshape(batch.size, -1).any(1).nonzero().flatten().tolist()
    if len(rows) == batch.size and not (batch.size == 1 and batch.indices):
        return None
    shown = tuple(rows[:MAX_ROWS])
    return Samples(len(rows), shown, tuple(batch.indices[row] for row in shown) if batch.indices else ())
