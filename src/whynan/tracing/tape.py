"""The most recent calls with their operands, within a byte budget."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.values import storage_id

MAX_CALLS = 1024
MAX_BACKWARD_OPS = 32
MIN_BACKWARD_OPS = 4
MAX_ANCESTORS = 96
MAX_DEPTH = 16
MAX_LOOKUPS = 4
ALWAYS_KEPT_DEPTH = 4
LARGE_BYTES = 1 << 20
DeferredCall = tuple[Any, ...]
"""A function that makes a call, and its arguments."""


class Tape:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.overhead = budget // MAX_CALLS + 1
        """The bytes that each call is charged on top of its result. This also bounds their number."""
        self.calls: deque[Call] = deque()
        self._backward_ops: deque[tuple[DeferredCall, int]] = deque()
        self._backward_size = 0
        self.size = 0
        self._small = self.overhead + LARGE_BYTES
        self._largest = self._latest_large = self._spent = 0
        """`_spent` is the clock of the latest large call that came before the end of a backward pass."""
        self.lookups: deque[tuple[Site, Tensor]] = deque(maxlen=MAX_LOOKUPS)
        """The sites and the indices of embeddings that have left the tape. A deep model begins with them."""

    def add_backward_op(self, call: DeferredCall, size: int) -> None:
        """Keep an op of a derivative's formula until `end_pass` at the latest.

        Only a few are kept. So they push little of the forward pass off the tape, and their memory is
        reused while it is still in the CPU's cache.
        """
        deferred = self._backward_ops
        deferred.append((call, size))
        self._backward_size += size
        self.size += size
        while len(deferred) > (
            MAX_BACKWARD_OPS if self._backward_size < self.budget // 16 else MIN_BACKWARD_OPS
        ):
            self._drop_backward_op()
        if self.size > self.budget:
            self.trim(self.budget)

    def _drop_backward_op(self) -> None:
        _, size = self._backward_ops.popleft()
        self._backward_size -= size
        self.size -= size

    def end_pass(self) -> None:
        self.size -= self._backward_size
        self._backward_ops, self._backward_size = deque(), 0
        self._spent = self._latest_large

    def release_spent(self) -> None:
        """Let go of the large results of finished passes, so that a new forward pass reuses their memory."""
        if self._spent:
            spent = itertools.takewhile(lambda call: call.site.clock <= self._spent, tuple(self.calls))
            self.trim(self.size - sum(call.size for call in spent))
            self._spent = 0

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.size += call.size
        if call.size > self._small:
            self._largest, self._latest_large = max(self._largest, call.size), call.site.clock
        if self.size > self.budget:
            self.trim(self.budget)

    def take_largest(self) -> int:
        """Return the size of the largest call since this was last asked, or 0 if none was large."""
        largest, self._largest = self._largest, 0
        return largest

    def charge(self, size: int) -> None:
        """Charge the newest call for something else that the tape keeps alive."""
        with contextlib.suppress(IndexError):
            newest = self.calls.pop()
            self.size -= newest.size
            self.add(newest._replace(size=newest.size + size))

    def trim(self, max_size: int) -> None:
        try:
            while self.size > max_size:
                if len(self._backward_ops) > MIN_BACKWARD_OPS or not self.calls:
                    self._drop_backward_op()
                else:
                    oldest = self.calls.popleft()  # Another thread may change the size during this call.
                    self.size -= oldest.size
                    if oldest.site.op.name == "embedding" and max_size:
                        self.lookups.append((oldest.site, oldest.args[1]))
        except IndexError:  # Another thread has emptied it meanwhile.
            self.size = 0

    def find(self, site: Site) -> Call | None:
        return next((call for call in self._newest_first() if call.site.clock == site.clock), None)

    def first_part(self, site: Site) -> Call | None:
        """Return the first of the calls that the running expression has made so far."""
        parts: dict[object, Call] = {}
        for call in self._newest_first():
            if (
                call.site.code is not site.code
                or call.site.offset != site.offset
                or call.site.library != site.library
            ):
                break
            if call.op is site.op or call.op in parts:
                break
            parts[call.op] = call
        return next(reversed(parts.values()), None)

    def within_node(self, node: Site, since: int) -> list[Call]:
        """Return the calls of the derivative of `node`, in the pass that began at the clock `since`."""
        return [call for call in self.since(since + 1) if call.site.node is node]

    def since(self, clock: int) -> list[Call]:
        """Return the calls from `clock` on, oldest first."""
        return list(itertools.takewhile(lambda call: call.site.clock >= clock, self._newest_first()))[::-1]

    def ancestors(self, tensors: Iterable[Tensor], before: int, since: int = 0) -> list[Call]:
        """Return the calls that made `tensors`, those that made their operands, and so on, oldest first.

        A call made a tensor if one of its outputs has that storage. The search goes MAX_DEPTH calls back.
        After MAX_ANCESTORS it takes only close ones, so that a long chain cannot crowd out a direct operand.
        """
        wanted = dict.fromkeys(map(storage_id, tensors), 1)
        found, too_deep = list[Call](), MAX_DEPTH + 1
        for call in self._newest_first():
            if call.site.clock >= before:
                continue
            if call.site.clock < since:
                break
            if type(call.result) is Tensor:
                depth = wanted.get(storage_id(call.result), too_deep)
            else:
                depth = min(
                    (wanted.get(storage_id(made), too_deep) for made in call.outputs()), default=too_deep
                )
            if depth <= (MAX_DEPTH if len(found) < MAX_ANCESTORS else ALWAYS_KEPT_DEPTH):
                found.append(call)
                for key in map(storage_id, call.inputs()):
                    wanted[key] = min(wanted.get(key, too_deep), depth + 1)
                if len(found) == 2 * MAX_ANCESTORS:
                    break
        return found[::-1]

    def _newest_first(self) -> Iterable[Call]:
        kept, deferred = tuple(self.calls), tuple(self._backward_ops)  # Other threads may append.
        tiers = (reversed(kept), (make(*parts) for (make, *parts), _ in reversed(deferred)))
        return heapq.merge(*tiers, key=lambda call: -call.site.clock)
