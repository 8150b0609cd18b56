"""What happens when an op reads or makes bad values: labels pass on, new sources begin, some end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.torch_internals.tensors import readable
from whynan.tracing import births, verdicts
from whynan.tracing.calls import Call, leaves
from whynan.tracing.ledger import Share, Taint, distinct
from whynan.tracing.ops import BRINGS_IN, CANNOT_GO_BAD, CASTS, SLICES
from whynan.tracing.sites import Site
from whynan.tracing.sources import Flow, Kind
from whynan.tracing.transfer import Transfer, uncovered
from whynan.tracing.values import all_finite, bad_mask, floats, has_nan, spell_bad

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

MOST_ABSORBERS = 6
_MISSING_DATA = (Kind.OUTSIDE, Kind.MISSING)
"""These stay missing data while elementwise ops outside any model keep them in their places."""
_NOT_ARITHMETIC = CASTS | {"abs"}  # isfinite begins with abs


def follow(mode: TracingMode, call: Call, finite: bool, live_args: tuple[Any, ...]) -> None:
    """Update the ledger for a call. `finite` says that none of its outputs is newly bad."""
    ledger = mode.tracer.ledger
    tainted = [(tensor, taint) for tensor in call.inputs() if (taint := ledger.taint_of(tensor))]
    verdicts.follow(mode, call, tainted)
    flows = [flow for _, taint in tainted if not taint.verdict for flow in taint.flows]
    if any(not flow.source.is_decoy for flow in flows):
        mode.tracer.note_contact(call)
    if not finite:
        for part in call.parts():
            _label_outputs(mode, part)
    if flows and call.site.node is None and torch.is_grad_enabled():
        differentiable = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(live_args))
        if differentiable:
            _note_absorbed(mode, call, finite, tainted)


def follow_view(mode: TracingMode, site: Site, base: Any, result: Any) -> None:
    """Slicing the bad elements off hides them, as any other selection does."""
    if site.op.name in SLICES and site.node is None and torch.is_grad_enabled() and base.requires_grad:
        taint = mode.tracer.ledger.taint_of(base)
        if taint and (flows := _absorbable(taint, site)) and all_finite([result]):
            for flow in flows:
                flow.source.absorbers.append(site)


def _absorbable(taint: Taint, site: Site) -> list[Flow]:
    return [
        flow
        for flow in taint.flows
        if flow.source.kind not in (Kind.UNWRITTEN, Kind.RECEIVED)
        and not taint.verdict
        and len(flow.source.absorbers) < MOST_ABSORBERS
        and all(known.key != site.key for known in flow.source.absorbers)
    ]


def _note_absorbed(mode: TracingMode, call: Call, finite: bool, tainted: list[tuple[Tensor, Taint]]) -> None:
    outputs = [output for output in call.outputs() if floats(output) is not None]
    for tensor, taint in tainted if outputs else ():
        flows = [flow for flow in _absorbable(taint, call.site) if not flow.source.is_decoy]
        if flows and (finite or len(taint.flows) > 1):
            overwritten = call.before(tensor) is not tensor
            present = {f.source for f in (flows if overwritten else mode.tracer.known_flows(tensor))}
            surviving = {f.source for output in outputs for f in mode.tracer.known_flows(output)}
            for flow in flows:
                if flow.source in present - surviving:
                    flow.source.absorbers.append(call.site)


def _label_outputs(mode: TracingMode, call: Call) -> None:
    tracer = mode.tracer
    outputs = [(at, values) for at, values in enumerate(map(floats, call.outputs())) if values is not None]
    outputs = [(at, values) for at, values in outputs if not all_finite([values])]
    if not outputs:
        return
    if call.op.name in BRINGS_IN:
        for at, values in outputs:
            if not tracer.known_flows(values):
                tracer.ledger.label_all(values, [births.brought_in(mode, call, at, values)])
        return
    constant = births.from_number(mode, call)
    phase, works = mode.phase(call.site), not call.only_moves and call.op.name not in _NOT_ARITHMETIC
    only_rescales = call.op.pointwise and call.site.scope is None and phase in ("data", "forward")
    largest = max((values.numel() for values in map(floats, call.inputs()) if values is not None), default=0)

    def onward(flow: Flow, values: Tensor, value: str) -> Flow:
        tracer.bad_results += flow.source.kind is not Kind.MASK
        worked = works and not (only_rescales and values.dim() and flow.source.kind in _MISSING_DATA)
        if flow.site is call.site and flow.source.kind is not Kind.UNSEEN:
            return flow._replace(worked=flow.worked or works)
        return flow.through(call.site, value, phase, worked, shrank=values.numel() < largest)

    if (only := _only_flow(mode, call, constant)) is not None:
        (_, values), *_ = outputs
        value = only.value if only.source.kind is Kind.MASK else spell_bad(values)
        tracer.ledger.label(values, [(onward(only, values, value), torch.tensor(True))])
        return
    transfer = Transfer(call, _held(mode, call), constant)
    labels = []
    for at, values in outputs:
        bad, value = bad_mask(values), spell_bad(values)
        shares = transfer.shares(at, values, bad)
        fresh = uncovered(bad, shares)
        shares, harmed = _split_harm(shares, values) if value == "NaN" else (shares, [])
        if harmed:
            harm = torch.stack([mask for _, mask in harmed]).any(0)
            shares += births.computed(mode, call, at, harm, tuple(distinct(flow for flow, _ in harmed)))
        if fresh is not None and call.op.in_place and (call.only_moves or call.op.name in CANNOT_GO_BAD):
            shares.append((births.unseen(mode, call, values, values, fresh), fresh))
        elif fresh is not None:
            shares += births.computed(mode, call, at, fresh)
        labels.append((values, [(onward(flow, values, value), mask) for flow, mask in shares]))
    for values, shares in labels:  # only now, since an output may be an operand too
        tracer.ledger.label(values, shares)


def _only_flow(mode: TracingMode, call: Call, constant: Flow | None) -> Flow | None:
    """The one flow that an op which moves data can have moved. It spares a look at the operands."""
    if not call.only_moves:
        return None
    flows = [constant] if constant else []
    for tensor in call.inputs():
        taint = mode.tracer.ledger.taint_of(tensor)
        if taint is not None and not taint.verdict:
            flows += taint.flows
        elif call.before(tensor) is not None and not all_finite([tensor]):
            return None
    return flows[0] if len(flows) == 1 else None


def _held(mode: TracingMode, call: Call) -> dict[int, list[Share]]:
    """The shares of each bad operand. Not every write is an op, so operands are rechecked, not trusted."""
    ledger, held = mode.tracer.ledger, {}
    for tensor in call.inputs():
        home, before = floats(tensor), call.before(tensor)
        if home is None:
            continue
        if before is None:  # overwritten: any element that has a label may have been bad
            held[id(tensor)] = ledger.shares(home, home.new_full((), torch.nan).expand_as(home))
        elif (values := readable(before)) is not None and not all_finite([values]):
            held[id(tensor)] = shares = ledger.shares(home, values)
            if (unknown := uncovered(bad_mask(values), shares)) is not None:
                shares.append((births.unseen(mode, call, home, values, unknown), unknown))
                if before is tensor:
                    ledger.label(home, shares)
    return held


def _split_harm(shares: list[Share], output: Tensor) -> tuple[list[Share], list[Share]]:
    """Separate the elements where a deliberate infinity has just turned into NaN."""
    if not any(flow.source.kind is Kind.MASK for flow, _ in shares) or not has_nan(output):
        return shares, []
    nan = output.isnan()
    masks = [(flow, mask) for flow, mask in shares if flow.source.kind is Kind.MASK]
    rest = [(flow, mask) for flow, mask in shares if flow.source.kind is not Kind.MASK]
    rest += [(flow, left) for flow, mask in masks if (left := mask & ~nan).any()]
    return rest, [(flow, harmed) for flow, mask in masks if (harmed := mask & nan).any()]
