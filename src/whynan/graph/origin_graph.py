"""The graph around an origin: the call that failed, the call that the user wrote, and what led to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.graph import Graph
from whynan.graph.nodes import GraphNode
from whynan.ops.spec import Family
from whynan.values import floats

MAX_NEARBY = 128


@dataclass(frozen=True)
class OriginGraph:
    """The nodes of an origin's evidence that edits and capsules start from. Each is None unless runnable."""

    failing: GraphNode | None = None
    """The call that made the bad value. In a backward pass it is one op of a derivative's formula."""
    forward: GraphNode | None = None
    """The call that the user wrote: `failing` itself, or the call whose derivative it is part of."""
    gradient: Tensor | None = None
    """The gradient that came into that derivative, if it is a first derivative."""
    order: int = 0
    """Which derivative failed, or 0 for the forward pass."""
    nearby: tuple[GraphNode, ...] = ()
    """The same function's other calls in the same optimizer step, nearest first. They have no edges."""

    @classmethod
    def of(cls, evidence: Evidence | None, recent: Sequence[Call] = ()) -> OriginGraph:
        """Return the graph of an origin's evidence. `recent` are the run's latest calls, even later ones."""
        if evidence is None:
            return cls()
        site = evidence.call.site
        # A second derivative may read nothing that the user's call made, so that call is no ancestor.
        home = next((call for call in recent if call.site.clock == site.home.clock), None)
        forward_call = evidence.forward or _rebuilt_forward(evidence) or home
        calls = [_with_stand_ins(call, evidence) for call in calls_of(evidence, home, forward_call)]
        runnable = {node.site.clock: node for node in Graph.of(calls, evidence).nodes if node.is_runnable}
        failing, nearby = runnable.get(site.clock), _nearby(evidence, recent)
        if site.code is not None or site.node is None:  # this covers a backward pass that the user wrote
            return cls(failing, failing, nearby=nearby)
        gradient = floats(evidence.gradient) if site.order == 1 else None
        return cls(failing, runnable.get(site.home.clock), gradient, site.order, nearby)


def calls_of(evidence: Evidence, *more: Call | None) -> list[Call]:
    """Return the evidence's calls and any `more`, oldest first and each once. The failing call is last."""
    every = (*evidence.ancestors, *more, evidence.forward, evidence.call)
    by_clock = {call.site.clock: call for call in every if call is not None}
    return [by_clock[clock] for clock in sorted(by_clock) if clock <= evidence.call.site.clock]


def _nearby(evidence: Evidence, recent: Sequence[Call]) -> tuple[GraphNode, ...]:
    home = evidence.call.site.home
    calls = [call for call in recent if call.site.code is home.code and call.site.step == home.step]
    calls.sort(key=lambda call: abs(call.site.clock - home.clock))
    nodes = (Graph.of([call], evidence).nodes[0] for call in calls[:MAX_NEARBY])
    return tuple(node for node in nodes if node.is_runnable)


def _rebuilt_forward(evidence: Evidence) -> Call | None:
    """Return a pointwise forward call that has left the tape, from the tensors that autograd saved of it."""
    site = evidence.call.site.node
    if site is None or site.node is not None or not site.op.pointwise or site.op.schema.written:
        return None
    saved = {name: tensor for name, tensor in evidence.saved.items() if not tensor.is_meta}
    if site.op.name == "sqrt" and "result" in saved:  # autograd saves its result and not its operand
        saved["self"] = saved["result"].square()
    if not saved or not all(name in saved for name in site.op.schema.arguments):
        return None
    args = tuple(saved[name] for name in site.op.schema.arguments)
    return Call(site, args, {}, site.op.func(*args), {id(tensor): tensor for tensor in args})


def _with_stand_ins(call: Call, evidence: Evidence) -> Call:
    """Return `call` with zeros for an overwritten operand that has no part in its failure.

    The tracer does not copy the weights that `addcdiv_` updates, or a batch norm's running statistics.
    The first fails by its denominator and the second by its input, whatever those held.
    """
    spec = call.op.spec
    if not ((spec.accumulates and spec.divides) or spec.family is Family.NORMALIZATION):
        return call
    lost = [tensor for tensor in call.written() if evidence.intact(call, tensor) is None]
    zeros = {id(tensor): torch.zeros_like(tensor) for tensor in lost}
    return call._replace(copies={**(call.copies or {}), **zeros})
