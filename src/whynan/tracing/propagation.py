"""What happens when an op reads or makes bad values: labels pass on, new origins begin, some end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.sites import Site
from whynan.ops.traits import BRINGS_IN, CANNOT_GO_BAD, CASTS, SLICES
from whynan.results.finding import BadValue
from whynan.torch_internals.tensors import readable
from whynan.tracing import births, verdicts
from whynan.tracing.attribution import Attribution, uncovered
from whynan.tracing.labels import Label, Share, distinct
from whynan.tracing.origins import Flow, OriginKind
from whynan.values import all_finite, bad_mask, floats, has_nan, worst_value

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

MAX_ABSORBERS = 6
_MISSING_DATA = (OriginKind.OUTSIDE, OriginKind.MISSING)
"""These stay missing data while elementwise ops outside any model keep them in their places."""
_NOT_ARITHMETIC = CASTS | {"abs"}  # isfinite begins with abs


def follow(mode: TracingMode, call: Call, finite: bool, live_args: tuple[Any, ...]) -> None:
    """Update the labels for a call. `finite` says that none of its outputs is newly bad."""
    labels = mode.tracer.labels
    labelled = [(tensor, label) for tensor in call.inputs() if (label := labels.label_of(tensor))]
    verdicts.follow(mode, call, labelled)
    flows = [flow for _, label in labelled if not label.verdict for flow in label.flows]
    if any(not flow.origin.is_low_priority for flow in flows):
        mode.tracer.note_contact(call)
    if not finite:
        for part in call.parts():
            _label_outputs(mode, part)
    if flows and call.site.node is None and torch.is_grad_enabled():
        differentiable = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(live_args))
        if differentiable:
            _note_absorbed(mode, call, finite, labelled)


def follow_view(mode: TracingMode, site: Site, base: Any, result: Any) -> None:
    """Slicing the bad elements off hides them, as any other selection does."""
    if site.op.name in SLICES and site.node is None and torch.is_grad_enabled() and base.requires_grad:
        label = mode.tracer.labels.label_of(base)
        if label and (flows := _absorbable(label, site)) and all_finite([result]):
            for flow in flows:
                flow.origin.absorbers.append(site)


def _absorbable(label: Label, site: Site) -> list[Flow]:
    return [
        flow
        for flow in label.flows
        if flow.origin.kind not in (OriginKind.UNWRITTEN, OriginKind.RECEIVED)
        and not label.verdict
        and len(flow.origin.absorbers) < MAX_ABSORBERS
        and all(known.key != site.key for known in flow.origin.absorbers)
    ]


def _note_absorbed(mode: TracingMode, call: Call, finite: bool, labelled: list[tuple[Tensor, Label]]) -> None:
    outputs = [output for output in call.outputs() if floats(output) is not None]
    for tensor, label in labelled if outputs else ():
        flows = [flow for flow in _absorbable(label, call.site) if not flow.origin.is_low_priority]
        if flows and (finite or len(label.flows) > 1):
            overwritten = call.before(tensor) is not tensor
            present = {f.origin for f in (flows if overwritten else mode.tracer.known_flows(tensor))}
            surviving = {f.origin for output in outputs for f in mode.tracer.known_flows(output)}
            for flow in flows:
                if flow.origin in present - surviving:
                    flow.origin.absorbers.append(call.site)


def _label_outputs(mode: TracingMode, call: Call) -> None:
    tracer = mode.tracer
    outputs = [(at, values) for at, values in enumerate(map(floats, call.outputs())) if values is not None]
    outputs = [(at, values) for at, values in outputs if not all_finite([values])]
    if not outputs:
        return
    if call.op.name in BRINGS_IN:
        for at, values in outputs:
            if not tracer.known_flows(values):
                tracer.labels.label_all(values, [births.brought_in(mode, call, at, values)])
        return
    constant = births.from_number(mode, call)
    phase, works = mode.phase(call.site), not call.only_moves and call.op.name not in _NOT_ARITHMETIC
    only_rescales = call.op.pointwise and call.site.scope is None and phase in ("data", "forward")
    largest = max((values.numel() for values in map(floats, call.inputs()) if values is not None), default=0)

    def onward(flow: Flow, values: Tensor, value: BadValue) -> Flow:
        tracer.bad_results += flow.origin.kind is not OriginKind.MASK
        worked = works and not (only_rescales and values.dim() and flow.origin.kind in _MISSING_DATA)
        if flow.site is call.site and flow.origin.kind is not OriginKind.UNSEEN:
            return flow._replace(worked=flow.worked or works)
        return flow.through(call.site, value, phase, worked, shrank=values.numel() < largest)

    if (only := _only_flow(mode, call, constant)) is not None:
        (_, values), *_ = outputs
        value = only.value if only.origin.kind is OriginKind.MASK else worst_value(values)
        tracer.labels.label(values, [(onward(only, values, value), torch.tensor(True))])
        return
    attribution = Attribution(call, _held(mode, call), constant)
    labels = []
    for at, values in outputs:
        bad, value = bad_mask(values), worst_value(values)
        shares = attribution.shares(at, values, bad)
        fresh = uncovered(bad, shares)
        shares, harmed = _split_harm(shares, values) if value == BadValue.NAN else (shares, [])
        if harmed:
            harm = torch.stack([mask for _, mask in harmed]).any(0)
            shares += births.computed(mode, call, at, harm, tuple(distinct(flow for flow, _ in harmed)))
        if fresh is not None and call.op.in_place and (call.only_moves or call.op.name in CANNOT_GO_BAD):
            shares.append((births.unseen(mode, call, values, values, fresh), fresh))
        elif fresh is not None:
            shares += births.computed(mode, call, at, fresh)
        labels.append((values, [(onward(flow, values, value), mask) for flow, mask in shares]))
    for values, shares in labels:  # only now, since an output may be an operand too
        tracer.labels.label(values, shares)


def _only_flow(mode: TracingMode, call: Call, constant: Flow | None) -> Flow | None:
    """The one flow that an op which moves data can have moved. It spares a look at the operands."""
    if not call.only_moves:
        return None
    flows = [constant] if constant else []
    for tensor in call.inputs():
        label = mode.tracer.labels.label_of(tensor)
        if label is not None and not label.verdict:
            flows += label.flows
        elif call.before(tensor) is not None and not all_finite([tensor]):
            return None
    return flows[0] if len(flows) == 1 else None


def _held(mode: TracingMode, call: Call) -> dict[int, list[Share]]:
    """The shares of each bad operand. Not every write is an op, so operands are rechecked, not trusted."""
    labels, held = mode.tracer.labels, {}
    for tensor in call.inputs():
        home, before = floats(tensor), call.before(tensor)
        if home is None:
            continue
        if before is None:  # overwritten: any element that has a label may have been bad
            held[id(tensor)] = labels.shares(home, home.new_full((), torch.nan).expand_as(home))
        elif (values := readable(before)) is not None and not all_finite([values]):
            held[id(tensor)] = shares = labels.shares(home, values)
            if (unknown := uncovered(bad_mask(values), shares)) is not None:
                shares.append((births.unseen(mode, call, home, values, unknown), unknown))
                if before is tensor:
                    labels.label(home, shares)
    return held


def _split_harm(shares: list[Share], output: Tensor) -> tuple[list[Share], list[Share]]:
    """Separate the elements where a deliberate infinity has just turned into NaN."""
    if not any(flow.origin.kind is OriginKind.MASK for flow, _ in shares) or not has_nan(output):
        return shares, []
    nan = output.isnan()
    masks = [(flow, mask) for flow, mask in shares if flow.origin.kind is OriginKind.MASK]
    rest = [(flow, mask) for flow, mask in shares if flow.origin.kind is not OriginKind.MASK]
    rest += [(flow, left) for flow, mask in masks if (left := mask & ~nan).any()]
    return rest, [(flow, harmed) for flow, mask in masks if (harmed := mask & nan).any()]
