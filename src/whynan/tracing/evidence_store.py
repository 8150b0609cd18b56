"""Keeping the operands of computed origins within a byte budget, in case one comes to matter.

Most origins are harmless, and nothing is diagnosed until a symptom asks. So when the budget runs out,
evidence is cut down (`cut_down`) and never dropped: what is left still gives the line and the cause.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, size_of
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.torch_internals.autograd import current_node, saved_tensors
from whynan.torch_internals.tensors import readable
from whynan.tracing.eviction import cut_down
from whynan.tracing.labels import LabelStore
from whynan.tracing.nodes import TracedBackward
from whynan.tracing.origins import Origin
from whynan.tracing.tape import Tape
from whynan.values import first_index, floats, storage_id

MAX_OVERSIZE = 3
"""How many calls that each exceed the whole budget are kept all the same, uncopied, until the step ends.

The logits of a language model are that large, and a failure in them must still be explained in full.
"""
MAX_SEARCHES = 4
SEARCH_WINDOW = 2048
"""Ancestors are searched for at once for so many origins of one expression, in so many ops.

A line that makes a harmless Inf in each turn of a loop would otherwise cost a search of the tape each time.
The others are searched for if they turn into NaN or reach a symptom, in what is then left on the tape.
"""
OwnWork = Callable[[str], AbstractContextManager[None]]


class EvidenceStore:
    def __init__(self, tape: Tape, labels: LabelStore, budget: int) -> None:
        self._tape = tape
        self._labels = labels
        self._budget = budget
        self._kept: list[weakref.ReferenceType[Origin]] = []
        self._oversize: list[weakref.ReferenceType[Origin]] = []
        self._searches: Counter[object] = Counter()
        self._window = 0
        self._size = 0
        """An upper bound: ancestors that several origins share are counted for each."""

    def admit(self, origin: Origin, backward: TracedBackward | None, own_work: OwnWork) -> None:
        """Keep what the diagnosis of a new origin would need."""
        site, node = origin.site, current_node()
        assert origin.evidence is not None
        if site.node is None or site.code is not None or node is None or backward is None:
            self._keep(origin, origin.evidence)
            return
        # Healthy derivatives make bad values and then mask them, so wait to see what leaves the node.
        if id(site.node) not in backward.pending:
            backward.pending[id(site.node)] = []
            backward.hooks.append(node.register_hook(self._node_hook(backward, site.node, own_work)))
        backward.pending[id(site.node)].append(origin)
        # The engine also adds up gradients under this node, but only after the node's hooks have run.
        # So an `add` counts as such a sum unless the hook turns out to run after it.
        origin.evidence.is_gradient_sum = site.op.name == "add"

    def admit_defined_nan(self, origin: Origin, first: Call) -> None:
        """Keep the first call of a function that has written NaN as its answer. That has its operands."""
        nan = torch.tensor(math.nan, device="cpu")
        origin.evidence = Evidence(first, 0, nan.isnan(), nan, self._labels.writes)
        self._keep(origin, origin.evidence)

    def complete(self, origin: Origin) -> None:
        """Search for an origin's ancestors if that was put off, now that it may matter."""
        if (evidence := origin.evidence) is not None and evidence.lacks_ancestors and origin.elements is None:
            self._add_ancestors(evidence)
            self._size += sum(ancestor.size for ancestor in evidence.ancestors)

    def end_step(self) -> None:
        if self._oversize:
            for origin in _alive(self._oversize):
                cut_down(origin)
            self._oversize = []

    def _node_hook(self, backward: TracedBackward, forward: Site, own_work: OwnWork) -> Callable[..., None]:
        def keep_what_leaves(leaving: tuple[Tensor | None, ...], _: object) -> None:
            with own_work("keep the operands of a derivative"):
                gradients = [gradient for gradient in map(floats, leaving) if gradient is not None]
                alive = {flow.origin: each for each in gradients for flow in self._labels.flows(each)}
                for origin in backward.pending.pop(id(forward), []):
                    if origin in alive and (evidence := origin.evidence) is not None:
                        if alive[origin].shape == evidence.bad.shape:
                            evidence.leaving = alive[origin].data[first_index(evidence.bad)].clone()
                        self._add_derivative(evidence, forward, backward.site.clock)
                        self._keep(origin, evidence)

        return keep_what_leaves

    def _add_derivative(self, evidence: Evidence, forward: Site, pass_began: int) -> None:
        """Add what explains a bad derivative in terms of the op that the user wrote.

        That is what the node saved, the forward call and its ancestors if they are still on the tape,
        the gradient that came in, and the earlier ops of the formula. It runs in the node's hook.
        """
        evidence.is_gradient_sum = False
        saved = {name: readable(tensor) for name, tensor in saved_tensors(current_node())}
        evidence.saved = {name: values.data for name, values in saved.items() if values is not None}
        known = list(evidence.saved.values())
        if (call := self._tape.find(forward)) is not None:
            is_small = size_of(call.inputs()) <= self._budget // 2
            evidence.forward = _with_copies(evidence, call) if is_small else call
            evidence.ancestors = self._tape.ancestors(call.inputs(), forward.clock)
            known += [*call.inputs(), *call.outputs()]
        formula = self._tape.within_node(forward, pass_began)
        self._add_incoming_gradient(evidence, formula, known, pass_began)
        evidence.ancestors += [each for each in formula if each.site.clock < evidence.call.site.clock]

    def _add_incoming_gradient(
        self, evidence: Evidence, formula: list[Call], known: list[Tensor], pass_began: int
    ) -> None:
        """Find the incoming gradient among the formula's operands.

        It is the one that neither the forward call nor the formula itself accounts for, and that an earlier
        node made. For the first node it is the `ones_like` that `backward` runs just before the pass begins.
        """
        explained = set(map(storage_id, [*known, *(made for each in formula for made in each.outputs())]))
        for tensor in (t for each in formula for t in each.inputs() if storage_id(t) not in explained):
            makers = self._tape.ancestors([tensor], formula[0].site.clock, pass_began - 2)
            if makers and (makers[-1].site.node is not None or makers[-1].op.name == "ones_like"):
                evidence.gradient = tensor
                evidence.ancestors += makers
                return

    def _keep(self, origin: Origin, evidence: Evidence) -> None:
        call = evidence.call
        if evidence.ancestors or self._may_search(origin):
            self._add_ancestors(evidence)
        else:
            evidence.lacks_ancestors = True
        evidence.size = 2 * size_of(call.inputs()) + size_of(call.outputs()) + evidence.bad.numel()
        if evidence.size > self._budget:
            self._keep_oversize(origin)
            return
        evidence.call = _with_copies(evidence, call)
        self._size += evidence.size + sum(ancestor.size for ancestor in evidence.ancestors)
        self._kept.append(weakref.ref(origin))
        if self._size > self._budget:
            self._make_room()

    def _may_search(self, origin: Origin) -> bool:
        if (window := origin.site.clock // SEARCH_WINDOW) != self._window:
            self._window, self._searches = window, Counter()
        self._searches[key := origin.key] += 1
        return self._searches[key] <= MAX_SEARCHES

    def _add_ancestors(self, evidence: Evidence) -> None:
        call, evidence.lacks_ancestors = evidence.call, False
        evidence.ancestors = evidence.ancestors or self._tape.ancestors(call.inputs(), call.site.clock)
        for tensor in (tensor for earlier in (call, *evidence.ancestors) for tensor in earlier.inputs()):
            if (allocation := self._labels.never_written(tensor)) is not None:
                evidence.unwritten[storage_id(tensor)] = allocation

    def _keep_oversize(self, origin: Origin) -> None:
        earlier = _alive(self._oversize)
        repeats, firsts = _split_repeats(earlier)
        for evicted in [*repeats, *firsts[: 1 - MAX_OVERSIZE]]:
            cut_down(evicted)
        self._oversize = [weakref.ref(each) for each in (*firsts[1 - MAX_OVERSIZE :], origin)]

    def _make_room(self) -> None:
        """Cut evidence down until a quarter of the budget is free. That of the newest origin stays whole.

        Repeats of an earlier origin go first, since a report covers only the earliest. Then the oldest go.
        """
        kept = _alive(self._kept)
        repeats, firsts = _split_repeats(kept[:-1])
        victims = [*repeats, *firsts]
        size = _size_of(kept)
        while victims and size > self._budget * 3 // 4:
            # Sizes are worked out again after each eighth, since doing so for each would take quadratic time.
            count = len(victims) // 8 + 1
            for origin in victims[:count]:
                cut_down(origin)
            del victims[:count]
            size = _size_of([*victims, kept[-1]])
        self._size = size
        self._kept = [weakref.ref(each) for each in kept if each.elements is None]


def _with_copies(evidence: Evidence, call: Call) -> Call:
    """Return `call` with its own copy of each operand, since weights will be written again."""
    copies: dict[int, Any] = dict(call.copies or {})
    for tensor in call.inputs():
        if id(tensor) not in copies and evidence.intact(call, tensor) is not None:
            copies[id(tensor)] = tensor.clone()
    return call._replace(copies=copies)


def _alive(references: list[weakref.ReferenceType[Origin]]) -> list[Origin]:
    return [origin for reference in references if (origin := reference()) is not None]


def _split_repeats(origins: list[Origin]) -> tuple[list[Origin], list[Origin]]:
    """Return the origins that repeat an earlier one's key, and the others, each in their order."""
    repeats, firsts = [], dict[object, Origin]()
    for origin in origins:
        if firsts.setdefault(origin.key, origin) is not origin:
            repeats.append(origin)
    return repeats, list(firsts.values())


def _size_of(origins: list[Origin]) -> int:
    """Return the bytes that the origins' evidence keeps alive, counting each shared ancestor once."""
    every = [origin.evidence for origin in origins if origin.evidence is not None]
    ancestors = {call.site.clock: call.size for evidence in every for call in evidence.ancestors}
    return sum(evidence.size for evidence in every) + sum(ancestors.values())
