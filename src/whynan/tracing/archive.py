"""Keeping the evidence of live origins, within a byte budget."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, size_of
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.results.finding import Finding
from whynan.torch_internals.autograd import current_node, saved_tensors
from whynan.torch_internals.dispatch import plain_torch
from whynan.torch_internals.tensors import readable
from whynan.tracing.graph import BackwardPass
from whynan.tracing.labels import LabelStore
from whynan.tracing.origins import Origin, OriginKind
from whynan.tracing.tape import Tape
from whynan.values import first_index, floats, storage_id

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

Explain = Callable[[Origin], Finding]
Keep = Callable[[Origin, Finding], object]
"""Makes an origin's keepsake from its evidence and its account."""


class Archive:
    def __init__(
        self, tape: Tape, labels: LabelStore, budget: int, explain: Explain, keep: Keep | None
    ) -> None:
        self._tape = tape
        self._labels = labels
        self._budget = budget
        self._explain = explain
        self._make_keepsake = keep
        self._kept: list[weakref.ReferenceType[Origin]] = []
        self._size = 0

    def account(self, origin: Origin) -> Finding:
        """The diagnosis of an origin by itself, made once."""
        if origin.account is None:
            with plain_torch():
                origin.account = self._explain(origin)
        return origin.account

    def keepsake(self, origin: Origin) -> object:
        """What the tracer's owner wants to outlive the evidence of a computed value, made once."""
        if (
            self._make_keepsake
            and origin.keepsake is None
            and origin.evidence
            and origin.kind is OriginKind.COMPUTED
        ):
            origin.keepsake = self._make_keepsake(origin, self.account(origin))
        return origin.keepsake

    def settle(self, origin: Origin) -> None:
        """Diagnose an origin now, so that its evidence can go."""
        self.account(origin)
        self.keepsake(origin)
        origin.evidence = None

    def admit(self, mode: TracingMode, origin: Origin) -> None:
        """Keep what a new origin's diagnosis would need."""
        site, node = origin.site, current_node()
        assert origin.evidence is not None
        if site.node is None or site.code is not None or node is None or mode.backward is None:
            self._keep(origin, origin.evidence)
            return
        # Healthy derivatives make bad values and mask them, so wait to see what leaves the node.
        if id(site.node) not in mode.backward.in_node:
            mode.backward.in_node[id(site.node)] = []
            mode.backward.hooks.append(
                node.register_hook(self._node_finisher(mode, mode.backward, site.node))
            )
        mode.backward.in_node[id(site.node)].append(origin)
        # The engine sums gradients after the node's hooks, so for a sum that hook never runs.
        origin.evidence.is_gradient_sum = site.op.name == "add"

    def admit_defined(self, origin: Origin) -> None:
        """For a NaN that torch writes as its answer, keep the op's first call, which has the operands."""
        self.account(origin)
        first = self._tape.first_part(origin.site)
        if first is not None and origin.site.node is None:
            nan = torch.tensor(math.nan, device="cpu")
            origin.evidence = Evidence(first, 0, nan.isnan(), nan, self._labels.writes)
            self._keep(origin, origin.evidence)

    def _node_finisher(self, mode: TracingMode, backward: BackwardPass, forward: Site) -> Callable[..., None]:
        def finish(leaving: tuple[Tensor | None, ...], _: object) -> None:
            with mode.tracer.guarded("explain a derivative"):
                gradients = [gradient for gradient in map(floats, leaving) if gradient is not None]
                alive = {
                    flow.origin: gradient
                    for gradient in gradients
                    for flow in mode.tracer.known_flows(gradient)
                }
                for origin in backward.in_node.pop(id(forward), []):
                    if origin in alive and (evidence := origin.evidence) is not None:
                        if alive[origin].shape == evidence.bad.shape:
                            evidence.leaving = alive[origin].data[first_index(evidence.bad)].clone()
                        self._add_derivative(evidence, forward, backward.site.clock)
                        self._keep(origin, evidence)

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

    def _keep(self, origin: Origin, evidence: Evidence) -> None:
        call = evidence.call
        if not evidence.ancestors:
            evidence.ancestors = self._tape.ancestors(call.inputs(), call.site.clock)
        for tensor in (tensor for earlier in (call, *evidence.ancestors) for tensor in earlier.inputs()):
            if (allocation := self._labels.never_written(tensor)) is not None:
                evidence.unwritten[storage_id(tensor)] = allocation
        own = 2 * size_of(call.inputs()) + size_of(call.outputs()) + evidence.bad.numel()
        if own > self._budget:
            self.settle(origin)
            return
        evidence.call = self._with_copies(evidence, call)
        evidence.size = own + sum(ancestor.size for ancestor in evidence.ancestors)
        self._size += evidence.size
        self._kept.append(weakref.ref(origin))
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
        live = [(origin, origin.evidence.size) for ref in self._kept if (origin := ref()) and origin.evidence]
        self._size = sum(size for _, size in live)
        firsts = {origin.key: origin for origin, _ in reversed(live)}
        # Repeats of an earlier origin go first, then the oldest. The newest stays.
        for origin, size in sorted(live[:-1], key=lambda entry: firsts[entry[0].key] is entry[0]):
            if self._size <= self._budget * 3 // 4:
                break
            self.settle(origin)
            self._size -= size
        self._kept = [weakref.ref(origin) for origin, _ in live if origin.evidence]
