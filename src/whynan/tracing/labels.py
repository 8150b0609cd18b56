"""Which origin each bad element comes from. Labels hang weakly on storages, so views share them."""

from __future__ import annotations

import enum
import functools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from whynan import faults
from whynan.graph.evidence import Write, Writes
from whynan.graph.sites import Site
from whynan.torch_internals.tensors import readable
from whynan.tracing import unwritten
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.values import all_finite, bad_mask, covers_storage, floats
from whynan.weak_maps import WeakMap

MAX_FLOWS = 8
"""A label has one byte for each element, and each flow takes a bit of it."""
MAX_WRITES = 8

Share = tuple[Flow, Tensor]
"""A flow, and a boolean mask of the elements that it accounts for."""


class Derived(enum.Enum):
    """How bad values decided a tensor that holds none itself."""

    TEST = enum.auto()
    """It is the result of `isnan` or the like."""
    CHOICE = enum.auto()
    """It holds the indices that `max` or `sort` returned."""
    CAST = enum.auto()
    """It holds integers that were cast from them."""


class Label(NamedTuple):
    """The origins of a storage's bad elements.

    A label is only ever read where an element is bad, so a write of finite values need not update it.
    """

    flows: tuple[Flow, ...]
    bits: Tensor | None = None
    """A byte for each element of the storage, whose bit n stands for `flows[n]`. None means all of them."""
    derived_by: Derived | None = None


class LabelStore:
    """The label of each storage that may hold bad elements, and the latest writes to every storage."""

    def __init__(self) -> None:
        self.by_storage: WeakMap[UntypedStorage, Label] = WeakMap()
        self.writes: Writes = WeakMap()

    def label_of(self, tensor: Tensor) -> Label | None:
        try:
            return self.by_storage.get(tensor.untyped_storage())
        except faults.ours(RuntimeError, NotImplementedError):
            values = readable(tensor)
            return None if values is None else self.by_storage.get(values.untyped_storage())

    def any_labelled(self, arguments: Iterable[object]) -> bool:
        for argument in arguments:  # noqa: SIM110 (this runs for every op while any mask is alive)
            if isinstance(argument, Tensor) and self.label_of(argument):
                return True
        return False

    def vouches_for(self, arguments: Sequence[object]) -> bool:
        """Return whether an op's only argument is a real tensor that is known to be finite without a scan.

        One that has a node is the result of an op, and has no label only if that was finite.
        """
        if len(arguments) != 1 or not isinstance(tensor := arguments[0], Tensor):
            return False
        return not (
            tensor.is_leaf or tensor.is_complex() or (self.by_storage.entries and self.label_of(tensor))
        )

    def shares(self, tensor: Tensor, values: Tensor) -> list[Share]:
        """Return the bad elements of `values` by flow.

        It is `tensor` itself, or a copy from before a write.
        """
        if self.label_of(tensor) is None or not (bad := bad_mask(values)).any():
            return []
        return self.split(tensor, bad)

    def split(self, tensor: Tensor, bad: Tensor) -> list[Share]:
        """Return the elements of `tensor` that are set in `bad` by flow. At least one must be set."""
        label = self.label_of(tensor)
        if label is None or label.derived_by:
            return []
        if (bits := _bits_like(label, tensor)) is None:
            return [(flow, bad) for flow in label.flows]
        masks = ((bits & (1 << position)).bool() & bad for position in range(len(label.flows)))
        return [(flow, mask) for flow, mask in zip(label.flows, masks, strict=True) if mask.any()]

    def flows(self, tensor: Tensor) -> list[Flow]:
        """Return the flows that are in a tensor now. It is scanned only if it has a label."""
        values = floats(tensor)
        if values is None or (label := self.label_of(values)) is None or all_finite([values]):
            return []
        if label.bits is None:
            return [] if label.derived_by else list(label.flows)
        return [flow for flow, _ in self.shares(values.data, values.data)]

    def label_all(self, tensor: Tensor, flows: Iterable[Flow], derived_by: Derived | None = None) -> None:
        """Attribute every bad element of the whole storage to `flows`."""
        self.by_storage[tensor.untyped_storage()] = Label(tuple(distinct_flows(flows)), None, derived_by)

    def label(self, tensor: Tensor, shares: list[Share]) -> None:
        """Label `tensor`'s bad elements, and leave the rest of its storage as it is."""
        old = self.label_of(tensor)
        if old is not None and (old.derived_by or covers_storage(tensor)):
            old = None
        flows = distinct_flows([*(old.flows if old else ()), *(flow for flow, _ in shares)])
        if len(flows) == 1:
            self.label_all(tensor, flows)
            return
        positions = {flow.origin.key: position for position, flow in enumerate(flows)}
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        bits = torch.zeros(count, dtype=torch.uint8, device=tensor.device)
        if old is not None:
            old_bits = _resized(old.bits, count)
            for position, flow in enumerate(old.flows):
                if (moved := positions.get(flow.origin.key)) is not None:
                    bits |= 1 << moved if old_bits is None else ((old_bits >> position) & 1) << moved
        own = torch.zeros(tensor.shape, dtype=torch.uint8, device=tensor.device)
        for flow, mask in shares:
            # Past the limit an origin is forgotten, and its elements get no label at all.
            if (moved := positions.get(flow.origin.key)) is not None:
                own |= mask.to(torch.uint8) << moved
        repeated = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
        _view(bits, tensor)[repeated].copy_(own[repeated])
        self.by_storage[tensor.untyped_storage()] = Label(tuple(flows), bits)

    def copy_bytes(self, target: Tensor, copied: Tensor) -> None:
        """Carry labels over where a whole storage is copied as bytes, which is how `deepcopy` works."""
        if covers_storage(target) and covers_storage(copied) and target.shape == copied.shape:
            self.forget(target)
            if label := self.label_of(copied):
                self.by_storage[target.untyped_storage()] = label

    def forget(self, tensor: Tensor) -> None:
        self.by_storage.discard(tensor.untyped_storage())

    def allocation_of(self, tensor: Tensor) -> Origin | None:
        """Return the origin of fresh memory that no op has written since."""
        label = self.label_of(tensor)
        if label is None or label.flows[0].origin.kind is not OriginKind.UNWRITTEN or label.flows[0].previous:
            return None
        is_whole = label.flows[0].site.op.spec.allocates  # A resized tensor keeps its old part.
        return label.flows[0].origin if is_whole and tensor.untyped_storage() not in self.writes else None

    def never_written(self, tensor: Tensor) -> Site | None:
        """Return where a tensor was allocated, if nothing has filled it.

        One that was allocated inside a module gets None, since a custom kernel may have written what it held.
        """
        origin = self.allocation_of(tensor)
        if origin is None or origin.site.scope or origin.site.node or unwritten.has_changed(origin, tensor):
            return None
        return origin.site

    def note_write(self, tensor: Tensor, write: Write) -> bool:
        """Remember a write, and return whether it is the first one seen on this storage."""
        storage = tensor.untyped_storage()
        writes = self.writes.get(storage)
        if writes is None:
            self.writes[storage] = deque([write], MAX_WRITES)
            return True
        writes.append(write)
        return False


def distinct_flows(flows: Iterable[Flow]) -> list[Flow]:
    """Return one flow for each origin's key, the earliest first and those of low priority last."""
    flows = list(flows)
    if len(flows) == 1:
        return flows
    chosen: dict[object, Flow] = {}
    for flow in sorted(
        flows, key=lambda flow: (flow.origin.is_low_priority, flow.origin.site.clock, -flow.length)
    ):
        chosen.setdefault(flow.origin.key, flow)
    return list(chosen.values())[:MAX_FLOWS]


def _bits_like(label: Label, tensor: Tensor) -> Tensor | None:
    if label.bits is None:
        return None
    bits = _resized(label.bits, tensor.untyped_storage().nbytes() // tensor.element_size())
    return None if bits is None else _view(bits, tensor)


def _resized(bits: Tensor | None, count: int) -> Tensor | None:
    """Return the bits for a storage seen as `count` elements: a complex one may be viewed as real."""
    if bits is None or len(bits) == count:
        return bits
    if 2 * len(bits) == count:
        return bits.repeat_interleave(2)
    return bits[::2] | bits[1::2] if len(bits) == 2 * count else None


def _view(bits: Tensor, tensor: Tensor) -> Tensor:
    return bits.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def union(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, masks)


def uncovered(bad: Tensor, shares: list[Share]) -> Tensor | None:
    """Return the bad elements that no share covers, or None."""
    if any(mask is bad for _, mask in shares):
        return None
    rest = bad > union(mask for _, mask in shares) if shares else bad
    return rest if rest.any() else None
