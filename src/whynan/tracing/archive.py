"""Keeping the evidence of live sources, within a byte budget."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.results.finding import Finding
from whynan.torch_internals.autograd import current_node, saved_tensors
from whynan.torch_internals.dispatch import plain_torch
from whynan.torch_internals.tensors import readable
from whynan.tracing.calls import Call, size_of
from whynan.tracing.evidence import Evidence
from whynan.tracing.graph import BackwardPass
from whynan.tracing.ledger import Ledger
from whynan.tracing.sites import Site
from whynan.tracing.sources import Kind, Source
from whynan.tracing.tape import Tape, storage_id
from whynan.tracing.values import first_index, floats

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

Explain = Callable[[Source], Finding]
Keep = Callable[[Source, Finding], object]
"""Makes a source's keepsake from its evidence and its account."""


class Archive:
    def __init__(self, tape: Tape, ledger: Ledger, budget: int, explain: Explain, keep: Keep | None) -> None:
        self._tape = tape
        self._ledger = ledger
        self._budget = budget
        self._explain = explain
        self._make_keepsake = keep
        self._kept: list[weakref.ReferenceType[Source]] = []
        self._size = 0

    def account(self, source: Source) -> Finding:
        """The diagnosis of a source by itself, made once."""
        if source.account is None:
            with plain_torch():
                source.account = self._explain(source)
        return source.account

    def keepsake(self, source: Source) -> object:
        """What the tracer's owner wants to outlive the evidence of a computed value, made once."""
        if (
            self._make_keepsake
            and source.keepsake is None
            and source.evidence
            and source.kind is Kind.COMPUTED
        ):
            source.keepsake = self._make_keepsake(source, self.account(source))
        return source.keepsake

    def settle(self, source: Source) -> None:
        """Diagnose a source now, so that its evidence can go."""
        self.account(source)
        self.keepsake(source)
        source.evidence = None

    def admit(self, mode: TracingMode, source: Source) -> None:
        """Keep what a new source's diagnosis would need."""
        site, node = source.site, current_node()
        assert source.evidence is not None
        if site.node is None or site.code is not None or node is None or mode.backward is None:
            self._keep(source, source.evidence)
            return
        # Healthy derivatives make bad values and mask them, so wait to see what leaves the node.
        if id(site.node) not in mode.backward.in_node:
            mode.backward.in_node[id(site.node)] = []
            mode.backward.hooks.append(
                node.register_hook(self._node_finisher(mode, mode.backward, site.node))
            )
        mode.backward.in_node[id(site.node)].append(source)
        # The engine sums gradients after the node's hooks, so for a sum that hook never runs.
        source.evidence.is_gradient_sum = site.op.name == "add"

    def admit_defined(self, source: Source) -> None:
        """For a NaN that torch writes as its answer, keep the op's first call, which has the operands."""
        self.account(source)
        first = self._tape.first_part(source.site)
        if first is not None and source.site.node is None:
            nan = torch.tensor(math.nan, device="cpu")
            source.evidence = Evidence(first, 0, nan.isnan(), nan, self._ledger.writes)
            self._keep(source, source.evidence)

    def _node_finisher(self, mode: TracingMode, backward: BackwardPass, forward: Site) -> Callable[..., None]:
        def finish(leaving: tuple[Tensor | None, ...], _: object) -> None:
            with mode.tracer.guarded("explain a derivative"):
                gradients = [gradient for gradient in map(floats, leaving) if gradient is not None]
                alive = {
                    flow.source: gradient
                    for gradient in gradients
                    for flow in mode.tracer.known_flows(gradient)
                }
                for source in backward.in_node.pop(id(forward), []):
                    if source in alive and (evidence := source.evidence) is not None:
                        if alive[source].shape == evidence.bad.shape:
                            evidence.leaving = alive[source].data[first_index(evidence.bad)].clone()
                        self._add_derivative(evidence, forward, backward.site.clock)
                        self._keep(source, evidence)

        return finish

    def _add_derivative(self, evidence: Evidence, forward: Site, since: int) -> None:
        evidence.is_gradient_sum = False
        saved = {name: readable(tensor) for name, tensor in saved_tensors(current_node())}
        evidence.saved = {name: values.data for name, values in saved.items() if values is not None}
        if (call := self._tape.find(forward)) is not None:
            evidence.forward = self._with_copies(evidence, call)
            evidence.ancestors = self._tape.ancestors(call.inputs(), forward.clock)
        steps = self._tape.within_node(forward, since)
        known = [*evidence.saved.values(), *(t for step in steps for t in step.outputs())]
        known += [*call.inputs(), *call.outputs()] if call else []
        own = set(map(storage_id, known))
        for tensor in (t for step in steps for t in step.inputs() if storage_id(t) not in own):
            makers = self._tape.ancestors([tensor], steps[0].site.clock, since - 2)
            if makers and (makers[-1].site.node is not None or makers[-1].op.name == "ones_like"):
                evidence.gradient = tensor
                evidence.ancestors += makers
                break
        evidence.ancestors += [step for step in steps if step.site.clock < evidence.call.site.clock]

    def _keep(self, source: Source, evidence: Evidence) -> None:
        call = evidence.call
        if not evidence.ancestors:
            evidence.ancestors = self._tape.ancestors(call.inputs(), call.site.clock)
        for tensor in (tensor for earlier in (call, *evidence.ancestors) for tensor in earlier.inputs()):
            if (allocation := self._ledger.never_written(tensor)) is not None:
                evidence.unwritten[storage_id(tensor)] = allocation
        own = 2 * size_of(call.inputs()) + size_of(call.outputs()) + evidence.bad.numel()
        if own > self._budget:
            self.settle(source)
            return
        evidence.call = self._with_copies(evidence, call)
        evidence.size = own + sum(ancestor.size for ancestor in evidence.ancestors)
        self._size += evidence.size
        self._kept.append(weakref.ref(source))
        if self._size > self._budget:
            self._make_room()

    def _with_copies(self, evidence: Evidence, call: Call) -> Call:
        """`call` with its own copy of each operand, since weights and buffers will be written again."""
        if size_of(call.inputs()) > self._budget // 2:
            return call
        copies: dict[int, Any] = dict(call.copies or {})
        for tensor in call.inputs():
            if id(tensor) not in copies and evidence.intact(call, tensor) is not None:
                copies[id(tensor)] = tensor.clone()
        return call._replace(copies=copies)

    def _make_room(self) -> None:
        live = [(source, source.evidence.size) for ref in self._kept if (source := ref()) and source.evidence]
        self._size = sum(size for _, size in live)
        firsts = {source.key: source for source, _ in reversed(live)}
        # Repeats of an earlier source go first, then the oldest. The newest stays.
        for source, size in sorted(live[:-1], key=lambda entry: firsts[entry[0].key] is entry[0]):
            if self._size <= self._budget * 3 // 4:
                break
            self.settle(source)
            self._size -= size
        self._kept = [weakref.ref(source) for source, _ in live if source.evidence]
