"""Which source each bad element belongs to. Entries hang weakly on storages, so views share them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from whynan.torch_internals.tensors import readable
from whynan.tracing.evidence import Write, Writes
from whynan.tracing.sites import Site
from whynan.tracing.sources import Flow, Kind
from whynan.tracing.values import bad_mask, covers_storage

MOST_FLOWS = 8
"""One bit each in a byte per element."""
MOST_WRITES = 8

Share = tuple[Flow, Tensor]
"""A flow, and a mask of the elements that it accounts for."""


class Taint(NamedTuple):
    """Labels matter only where an element is bad, so finite writes need not update them."""

    flows: tuple[Flow, ...]
    bits: Tensor | None = None
    """For each element of the storage, the set of its flows. None where they all apply throughout."""
    verdict: str = ""
    """Set on a tensor that is not bad itself, but was decided by bad values."""


class Ledger:
    def __init__(self) -> None:
        self.taints: WeakKeyDictionary[UntypedStorage, Taint] = WeakKeyDictionary()
        self.writes: Writes = WeakKeyDictionary()

    def taint_of(self, tensor: Tensor) -> Taint | None:
        try:
            return self.taints.get(tensor.untyped_storage())
        except (RuntimeError, NotImplementedError):
            values = readable(tensor)
            return None if values is None else self.taints.get(values.untyped_storage())

    def any_tainted(self, arguments: Iterable[object]) -> bool:
        for argument in arguments:  # noqa: SIM110 (this runs for every op while any mask is alive)
            if isinstance(argument, Tensor) and self.taint_of(argument):
                return True
        return False

    def shares(self, tensor: Tensor, values: Tensor) -> list[Share]:
        """The bad elements of `values` by flow. They are `tensor`'s own, or a copy from before a write."""
        taint = self.taint_of(tensor)
        if taint is None or taint.verdict:
            return []
        bad = bad_mask(values)
        bits = _bits_like(taint, tensor)
        if bits is None:
            return [(flow, bad) for flow in taint.flows] if bad.any() else []
        masks = ((bits & (1 << position)).bool() & bad for position in range(len(taint.flows)))
        return [(flow, mask) for flow, mask in zip(taint.flows, masks, strict=True) if mask.any()]

    def label_all(self, tensor: Tensor, flows: Iterable[Flow], verdict: str = "") -> None:
        """Put every bad element of the whole storage down to `flows`."""
        self.taints[tensor.untyped_storage()] = Taint(tuple(distinct(flows)), None, verdict)

    def label(self, tensor: Tensor, shares: list[Share]) -> None:
        """Label `tensor`'s bad elements, and leave the rest of its storage as it is."""
        old = self.taint_of(tensor)
        if old is not None and (old.verdict or covers_storage(tensor)):
            old = None
        flows = distinct([*(old.flows if old else ()), *(flow for flow, _ in shares)])
        if len(flows) == 1:
            self.label_all(tensor, flows)
            return
        positions = {flow.source.key: position for position, flow in enumerate(flows)}
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        bits = torch.zeros(count, dtype=torch.uint8, device=tensor.device)
        if old is not None:
            old_bits = _resized(old.bits, count)
            for position, flow in enumerate(old.flows):
                if (moved := positions.get(flow.source.key)) is not None:
                    bits |= 1 << moved if old_bits is None else ((old_bits >> position) & 1) << moved
        own = torch.zeros(tensor.shape, dtype=torch.uint8, device=tensor.device)
        for flow, mask in shares:
            # Past the limit a source is forgotten, and its elements get no label at all.
            if (moved := positions.get(flow.source.key)) is not None:
                own |= mask.to(torch.uint8) << moved
        repeated = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
        _view(bits, tensor)[repeated].copy_(own[repeated])
        self.taints[tensor.untyped_storage()] = Taint(tuple(flows), bits)

    def copy_bytes(self, target: Tensor, source: Tensor) -> None:
        """Carry labels over where a whole storage is copied as bytes, which is how `deepcopy` works."""
        if covers_storage(target) and covers_storage(source) and target.shape == source.shape:
            self.forget(target)
            if taint := self.taint_of(source):
                self.taints[target.untyped_storage()] = taint

    def forget(self, tensor: Tensor) -> None:
        self.taints.pop(tensor.untyped_storage(), None)

    def never_written(self, tensor: Tensor) -> Site | None:
        """Where a tensor was allocated, if no op has filled it. Inside a model a custom kernel may have."""
        taint = self.taint_of(tensor)
        if taint is None or taint.flows[0].source.kind is not Kind.UNWRITTEN or taint.flows[0].previous:
            return None
        site = taint.flows[0].site
        if not site.op.name.startswith(("empty", "new_empty")):  # a resized tensor keeps its old part
            return None
        return None if site.scope or site.node or tensor.untyped_storage() in self.writes else site

    def note_write(self, tensor: Tensor, write: Write) -> bool:
        """Remember a write, and say whether it is the first one seen on this storage."""
        storage = tensor.untyped_storage()
        writes = self.writes.get(storage)
        if writes is None:
            self.writes[storage] = deque([write], MOST_WRITES)
            return True
        writes.append(write)
        return False


def distinct(flows: Iterable[Flow]) -> list[Flow]:
    """One flow for each place that bad values came from: real sources before decoys, then the earliest."""
    flows = list(flows)
    if len(flows) == 1:
        return flows
    chosen: dict[object, Flow] = {}
    for flow in sorted(flows, key=lambda flow: (flow.source.is_decoy, flow.source.site.clock, -flow.length)):
        chosen.setdefault(flow.source.key, flow)
    return list(chosen.values())[:MOST_FLOWS]


def _bits_like(taint: Taint, tensor: Tensor) -> Tensor | None:
    bits = _resized(taint.bits, tensor.untyped_storage().nbytes() // tensor.element_size())
    return None if bits is None else _view(bits, tensor)


def _resized(bits: Tensor | None, count: int) -> Tensor | None:
    """Labels for a storage seen as `count` elements: a complex storage may be viewed as real, and back."""
    if bits is None or len(bits) == count:
        return bits
    if 2 * len(bits) == count:
        return bits.repeat_interleave(2)
    return bits[::2] | bits[1::2] if len(bits) == 2 * count else None


def _view(bits: Tensor, tensor: Tensor) -> Tensor:
    return bits.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
