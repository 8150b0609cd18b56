"""The most recent calls with their operands, within a byte budget."""

from __future__ import annotations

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
MAX_PASSING = 32
MIN_PASSING = 4
MAX_ANCESTORS = 96
DEEPEST = 16
ALWAYS_KEPT_DEPTH = 4
Passing = tuple[Any, ...]
"""A function that makes a call, and its arguments."""


class Tape:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.least_size = budget // MAX_CALLS + 1
        """What each call is charged on top of its result, which also bounds their number."""
        self.calls: deque[Call] = deque()
        self._passing: deque[tuple[Passing, int]] = deque()
        self._passing_size = 0
        self.size = 0

    def add_passing(self, call: Passing, size: int) -> None:
        """Keep a step of a derivative for a short while, with live operands, until `end_pass`.

        So they push out little of the forward pass, and their memory is reused while it is in the cache.
        """
        passing = self._passing
        passing.append((call, size))
        self._passing_size += size
        self.size += size
        while len(passing) > (MAX_PASSING if self._passing_size < self.budget // 16 else MIN_PASSING):
            self._drop_passing()
        if self.size > self.budget:
            self.trim(self.budget)

    def _drop_passing(self) -> None:
        _, size = self._passing.popleft()
        self._passing_size -= size
        self.size -= size

    def end_pass(self) -> None:
        self.size -= self._passing_size
        self._passing, self._passing_size = deque(), 0

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.size += call.size
        if self.size > self.budget:
            self.trim(self.budget)

    def age(self, size: int) -> None:
        """Charge the newest call for something else that the tape keeps alive."""
        if self.calls:
            newest = self.calls.pop()
            self.size -= newest.size
            self.add(newest._replace(size=newest.size + size))

    def trim(self, most: int) -> None:
        try:
            while self.size > most:
                if len(self._passing) > MIN_PASSING or not self.calls:
                    self._drop_passing()
                else:
                    self.size -= self.calls.popleft().size
        except IndexError:  # another thread was faster
            self.size = 0

    def find(self, site: Site) -> Call | None:
        return next((call for call in self._newest_first() if call.site is site), None)

    def first_part(self, site: Site) -> Call | None:
        """The first of the calls that the running expression has made so far."""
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
        """The calls that the derivative of `node` has made in the pass that began at `since`, in order."""
        in_pass = itertools.takewhile(lambda call: call.site.clock > since, self._newest_first())
        return [call for call in in_pass if call.site.node is node][::-1]

    def ancestors(self, tensors: Iterable[Tensor], before: int, since: int = 0) -> list[Call]:
        """The calls that made `tensors`, those that made their operands, and so on, in order."""
        wanted = dict.fromkeys(map(storage_id, tensors), 1)
        found: list[Call] = []
        for call in self._newest_first():
            if call.site.clock >= before:
                continue
            if call.site.clock < since:
                break
            made = [call.result] if type(call.result) is Tensor else call.outputs()
            depth = min((wanted.get(storage_id(tensor), DEEPEST + 1) for tensor in made), default=DEEPEST + 1)
            if depth <= (DEEPEST if len(found) < MAX_ANCESTORS else ALWAYS_KEPT_DEPTH):
                found.append(call)
                for key in map(storage_id, call.inputs()):
                    wanted[key] = min(wanted.get(key, DEEPEST + 1), depth + 1)
                if len(found) == 2 * MAX_ANCESTORS:
                    break
        return found[::-1]

    def _newest_first(self) -> Iterable[Call]:
        kept, passing = tuple(self.calls), tuple(self._passing)  # other threads may append meanwhile
        tiers = (reversed(kept), (make(*parts) for (make, *parts), _ in reversed(passing)))
        return heapq.merge(*tiers, key=lambda call: -call.site.clock)
