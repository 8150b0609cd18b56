"""What happens when an op reads or makes bad values: labels pass on, new origins begin, some end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.sites import Site
from whynan.results.finding import BadValue, Subject
from whynan.torch_internals.tensors import readable
from whynan.tracing import control_flow, new_origins
from whynan.tracing.attribution import Attribution
from whynan.tracing.labels import Label, Share, distinct_flows, uncovered, union
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.tracing.thread import TracedThread
from whynan.values import all_finite, bad_mask, floats, has_nan, worst_value

MAX_ABSORBERS = 6
_MISSING_DATA = (OriginKind.OUTSIDE, OriginKind.MISSING)
"""These stay missing data while elementwise ops outside any model keep them in their places."""


def follow(thread: TracedThread, call: Call, finite: bool, live_args: tuple[Any, ...]) -> None:
    """Update the labels after a call. `finite` says that none of its outputs is newly bad."""
    labels = thread.tracer.labels
    for tensor in () if finite else call.inputs():
        new_origins.relabel_if_filled_unseen(thread, tensor, call.site)
    labelled = [(tensor, label) for tensor in call.inputs() if (label := labels.label_of(tensor))]
    if labelled:
        control_flow.follow(thread.tracer, call, labelled)
    flows = [flow for _, label in labelled if not label.derived_by for flow in label.flows]
    if any(not flow.origin.is_low_priority for flow in flows):
        thread.tracer.note_bad_read(call)
    if not finite and flows and not (call.only_moves or call.op.spec.casts):
        _note_holders(thread, labelled)
    if not finite and not _pass_straight_through(thread, call, labelled):
        for part in call.parts():
            _label_outputs(thread, part)
    if flows and call.site.node is None and torch.is_grad_enabled():
        differentiable = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(live_args))
        if differentiable:
            _note_absorbed(thread, call, finite, labelled)


def _note_holders(thread: TracedThread, labelled: list[tuple[Tensor, Label]]) -> None:
    """Name the weight, buffer or optimizer state in which arithmetic first meets a value that no op made."""
    for tensor, label in labelled:
        for flow in label.flows:
            origin = flow.origin
            is_stored = origin.kind is OriginKind.UNWRITTEN or origin.site.op.name == "set"
            may_be_held = is_stored or (origin.kind is OriginKind.OUTSIDE and thread.scope is not None)
            if may_be_held and origin.held_in is None and _is_in(thread, origin, tensor):
                names, optimizer = thread.tracer.names, thread.update.optimizer if thread.update else None
                origin.held_in = names.holder_of(tensor, optimizer) or Subject("tensor")
                if origin.kind is OriginKind.OUTSIDE and (is_stored or origin.held_in.name):
                    origin.entry = names.entry_of(functools.partial(_came_in_with, thread, origin))


def _came_in_with(thread: TracedThread, origin: Origin, tensor: Tensor) -> bool:
    return any(flow.origin is origin and not flow.previous for flow in thread.tracer.labels.flows(tensor))


def _is_in(thread: TracedThread, origin: Origin, tensor: Tensor) -> bool:
    return any(flow.origin is origin for flow in thread.tracer.labels.flows(tensor))


def follow_view(thread: TracedThread, site: Site, base: Any, result: Any) -> None:
    """Note a slice that leaves the bad elements out, which hides them from the loss as `where` would."""
    if site.op.spec.slices and site.node is None and torch.is_grad_enabled() and base.requires_grad:
        label = thread.tracer.labels.label_of(base)
        if label and (flows := _absorbable(label, site)) and all_finite([result]):
            for flow in flows:
                flow.origin.absorbers.append(site)


def _absorbable(label: Label, site: Site) -> list[Flow]:
    """Return the flows for which `site` would be a new absorber."""
    return [
        flow
        for flow in label.flows
        if flow.origin.kind not in (OriginKind.UNWRITTEN, OriginKind.RECEIVED)
        and not label.derived_by
        and len(flow.origin.absorbers) < MAX_ABSORBERS
        and all(known.key != site.key for known in flow.origin.absorbers)
    ]


def _note_absorbed(
    thread: TracedThread, call: Call, finite: bool, labelled: list[tuple[Tensor, Label]]
) -> None:
    """Note the origins that went into a differentiable call and did not come out.

    Its derivative meets them.
    """
    outputs = [output for output in call.outputs() if floats(output) is not None]
    if not outputs:
        return
    for tensor, label in labelled:
        flows = [flow for flow in _absorbable(label, call.site) if not flow.origin.is_low_priority]
        if flows and (finite or len(label.flows) > 1):
            overwritten = call.before(tensor) is not tensor
            present = {f.origin for f in (flows if overwritten else thread.tracer.labels.flows(tensor))}
            surviving = {f.origin for output in outputs for f in thread.tracer.labels.flows(output)}
            for flow in flows:
                if flow.origin in present - surviving:
                    flow.origin.absorbers.append(call.site)


def _pass_straight_through(thread: TracedThread, call: Call, labelled: list[tuple[Tensor, Label]]) -> bool:
    """Label the result of a pointwise op whose infinities are just those of one operand, or return False.

    This is how most harmless values travel, and it takes a fraction of the work of `_label_outputs`.
    """
    if len(labelled) != 1 or not (call.op.pointwise and call.op.is_plain):
        return False
    (operand, label), result = labelled[0], call.result
    if label.derived_by or len(label.flows) > 1 or not (_is_real_dense(result) and _is_real_dense(operand)):
        return False
    if (value := worst_value(result)) == BadValue.NAN or new_origins.has_bad_number(call):
        return False
    if not torch.equal(bad_mask(result), bad_mask(operand).to(result.device)):
        return False
    thread.tracer.labels.label_all(result, [_extender(thread, call)(label.flows[0], result, value)])
    return True


def _is_real_dense(value: Any) -> bool:
    return type(value) is Tensor and floats(value) is value and not value.is_complex()


def _label_outputs(thread: TracedThread, call: Call) -> None:
    """Give each bad element of a call's outputs a flow: one from an operand, or that of a new origin."""
    labels = thread.tracer.labels
    outputs = [(at, values) for at, values in enumerate(map(floats, call.outputs())) if values is not None]
    if len(outputs) > 1 or not call.op.is_plain:  # Otherwise the caller's scan was of this very tensor.
        outputs = [(at, values) for at, values in outputs if not all_finite([values])]
    if not outputs:
        return
    if call.op.spec.brings_in:
        for _, values in outputs:
            if not labels.flows(values):
                labels.label_all(values, [new_origins.from_outside(thread, call, values)])
        return
    constant, extend = new_origins.from_number(thread, call), _extender(thread, call)
    if (only := _only_flow(thread, call, constant)) is not None:
        (_, values), *_ = outputs
        value = only.value if only.origin.kind is OriginKind.MASK else worst_value(values)
        labels.label(values, [(extend(only, values, value), torch.tensor(True))])
        return
    attribution, results = Attribution(call, _operand_shares(thread, call), constant), []
    for at, values in outputs:
        value = worst_value(values)
        shares = _output_shares(thread, call, attribution, at, values, value)
        if len(shares) > 1 and value == BadValue.NAN:  # The NaN may be another origin's.
            extended = [(extend(flow, values, worst_value(values[mask])), mask) for flow, mask in shares]
        else:
            extended = [(extend(flow, values, value), mask) for flow, mask in shares]
        results.append((values, extended))
    for values, shares in results:  # Only now, since an output may be an operand too.
        labels.label(values, shares)


def _output_shares(
    thread: TracedThread, call: Call, attribution: Attribution, at: int, values: Tensor, value: BadValue
) -> list[Share]:
    """Split one output's bad elements into three: inherited, a mask turned into NaN, and new."""
    bad = bad_mask(values)
    shares = attribution.shares(at, values, bad)
    new = uncovered(bad, shares)
    shares, harmed = _split_harm(shares, values) if value == BadValue.NAN else (shares, [])
    if harmed:
        masks = tuple(distinct_flows(flow for flow, _ in harmed))
        shares += new_origins.from_op(thread, call, at, union(mask for _, mask in harmed), value, masks)
    if new is not None and call.op.in_place and (call.only_moves or call.op.spec.cannot_go_bad):
        # Such an op makes no bad value, so these were in its target already.
        shares.append((new_origins.from_untraced_write(thread, call, values, values, new), new))
    elif new is not None:
        shares += new_origins.from_op(thread, call, at, new, value)
    return shares


def _extender(thread: TracedThread, call: Call) -> Callable[[Flow, Tensor, BadValue], Flow]:
    """Return a function that extends a flow through `call`, given the output that it reaches."""
    phase = thread.phase(call.site)
    # `abs` is no arithmetic here, because it is the first op of `isfinite`.
    is_arithmetic = not (call.only_moves or call.op.spec.casts or call.op.name == "abs")
    only_rescales = call.op.pointwise and call.site.scope is None and phase in ("data", "forward")
    operands = [] if call.op.pointwise else call.inputs()  # A pointwise result is never the smaller.
    largest = max((values.numel() for values in map(floats, operands) if values is not None), default=0)

    def extend(flow: Flow, output: Tensor, value: BadValue) -> Flow:
        thread.tracer.bad_results += flow.origin.kind is not OriginKind.MASK
        if flow.site is call.site and flow.origin.kind is not OriginKind.UNSEEN:  # It began in this call.
            return flow._replace(saw_arithmetic=flow.saw_arithmetic or is_arithmetic)
        if value == BadValue.NAN and flow.value != value:
            thread.tracer.evidence.complete(flow.origin)
        stays_missing = only_rescales and output.dim() > 0 and flow.origin.kind in _MISSING_DATA
        shrank = output.numel() < largest
        return flow.through(call.site, value, phase, is_arithmetic and not stays_missing, shrank)

    return extend


def _only_flow(thread: TracedThread, call: Call, constant: Flow | None) -> Flow | None:
    """Return the flow of an op that only moves data, if its operands hold just one. That needs no rerun."""
    if not call.only_moves:
        return None
    flows = [constant] if constant else []
    for tensor in call.inputs():
        label = thread.tracer.labels.label_of(tensor)
        if label is not None and not label.derived_by:
            flows += label.flows
        elif call.before(tensor) is not None and not all_finite([tensor]):
            return None
    return flows[0] if len(flows) == 1 else None


def _operand_shares(thread: TracedThread, call: Call) -> dict[int, list[Share]]:
    """Return the shares of each bad operand, by its `id`.

    Not every write is an op, so each operand is scanned, and bad values without a label get an origin.
    """
    labels, held = thread.tracer.labels, {}
    for tensor in call.inputs():
        home, before = floats(tensor), call.before(tensor)
        if home is None:
            continue
        if before is None:  # It was overwritten, so any element that has a label may have been bad
            held[id(tensor)] = labels.shares(home, home.new_full((), torch.nan).expand_as(home))
        elif (values := home if before is tensor else readable(before)) is not None and not all_finite(
            [values]
        ):
            bad = bad_mask(values)
            held[id(tensor)] = shares = labels.split(home, bad)
            if (unknown := uncovered(bad, shares)) is not None:
                shares.append((new_origins.from_untraced_write(thread, call, home, values, unknown), unknown))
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
