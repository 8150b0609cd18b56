"""The ways in which bad values first appear: from an op, a Python number, outside data or an unseen write."""

from __future__ import annotations

import cmath
import math
import sys

import torch
from torch import Tensor

from whynan.events.listener import progress
from whynan.frames import Position
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.results.finding import BadValue, Subject
from whynan.torch_internals.autograd import current_node
from whynan.tracing import unwritten
from whynan.tracing.elements import BadElements
from whynan.tracing.labels import LabelStore, Share, uncovered
from whynan.tracing.node_log import ORIGINS
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.tracing.python_values import Made, Provenance
from whynan.tracing.thread import TracedThread
from whynan.values import Index, all_finite, bad_mask, first_index, floats, worst_value

_NOT_VALUES = ("p", "ord", "min", "max")
_FILLS_WITH_ARGUMENT = ("full", "full_like", "new_full")


def from_op(
    thread: TracedThread, call: Call, at: int, bad: Tensor, worst: BadValue, masks: tuple[Flow, ...] = ()
) -> list[Share]:
    """Start origins for the new bad elements `bad` of the call's output number `at`.

    `worst` is the output's `worst_value`. NaN and Inf get an origin each,
    since one may be harmless where the other is not.
    """
    output = floats(call.outputs()[at])
    assert output is not None
    if call.site.node is not None and (inherited := _forward_shares(bad)):
        return inherited
    nan = output.isnan() & bad if worst == BadValue.NAN else None
    shares, kinds = [], [bad] if nan is None else [nan, bad & ~nan]
    for mask in kinds:
        if mask is bad or mask.any():
            first = output[first_index(mask)].clone()
            evidence = Evidence(call, at, mask, first, thread.tracer.labels.writes)
            origin = Origin(OriginKind.COMPUTED, call.site, worst_value(first), thread.phase(call.site))
            origin.evidence = evidence
            if origin.phase == "optimizer":  # The first parameter stands for all that fail in the same way.
                earlier = thread.update_origins.setdefault(origin.key, origin)
                if earlier is not origin:
                    shares.append((Flow.start(earlier), mask))
                    continue
                name = next(filter(None, map(thread.tracer.names.of, call.written())), "")
                origin.subject = Subject("tensor", name) if name else None
            origin.masks, origin.is_ignored = masks, progress.is_ignoring
            origin.may_be_mask = call.op.name == "log" and _is_zeros_and_infinities(output)
            origin.callers = _callers(thread, call.site)
            if call.site.node is None and torch.is_grad_enabled():
                thread.nodes.note_origin(origin)
            thread.tracer.evidence.admit(origin, thread.backward, thread.tracer.own_work)
            shares.append((Flow.start(origin), mask))
    return shares


def _callers(thread: TracedThread, site: Site) -> tuple[Position, ...]:
    """Return the running callers. Of a derivative's forward op, only the nearest was noted."""
    if site.home is site:
        return thread.tracer.user_code.callers(sys._getframe())
    return (site.home.caller,) if site.home.caller else ()


def _forward_shares(bad: Tensor) -> list[Share]:
    """Attribute a bad derivative to the origins that its forward op made. It is the same fault."""
    node = current_node()
    origins: list[Origin] = node.metadata.get(ORIGINS, []) if node else []
    shares, left = [], bad
    for origin in origins:
        forward = origin.evidence.bad if origin.evidence else None
        mask = bad & forward if forward is not None and forward.shape == bad.shape else bad
        if mask.any():
            shares.append((Flow.start(origin), mask))
            left = left & ~mask
    if shares and left.any():
        shares.append((shares[0][0], left))
    return shares


def has_bad_number(call: Call) -> bool:
    return _bad_number(call) is not None


def _bad_number(call: Call) -> float | complex | None:
    if call.op.reads_flat_arguments and not call.kwargs:  # Most calls have none, and this is far quicker.
        numbers = [argument for argument in call.args if isinstance(argument, float | complex)]
        if all(map(cmath.isfinite, numbers)):
            return None
    named = (v for name, v in call.operands() if isinstance(v, float | complex) and name not in _NOT_VALUES)
    return next((number for number in named if not cmath.isfinite(number)), None)


def from_number(thread: TracedThread, call: Call) -> Flow | None:
    """Return the flow of a NaN or Inf that an op was given as a Python number."""
    number = _bad_number(call)
    if number is None:
        return None
    value = BadValue.of(math.nan if cmath.isnan(number) else math.copysign(math.inf, number.real))
    site = call.site
    is_given = not call.only_moves or (site.direct and call.op.name in _FILLS_WITH_ARGUMENT)
    made, departure = _provenance(thread, site, value, is_given)
    if departure:
        return departure.flow._replace(value=value)
    if value == BadValue.NAN and call.only_moves and (defined := _defined_by_torch(thread, site)):
        return Flow.start(defined)
    if not call.only_moves:
        is_deliberate = made is Made.CONSTANT
    elif value == BadValue.NAN:
        is_deliberate = made.is_written or _is_torchs_own(site)
    else:  # Filling with an infinity is how a mask is made.
        is_deliberate = made is not Made.COMPUTED
    if is_deliberate:
        kind = OriginKind.MISSING if value == BadValue.NAN else OriginKind.MASK
        return Flow.start(Origin(kind, site, value, thread.phase(site)))
    origin = Origin(OriginKind.OUTSIDE, site, value, thread.phase(site))
    origin.callers = _callers(thread, site)
    origin.may_be_mask = call.only_moves and value != BadValue.NAN
    origin.possibly_from = _possibly_from(thread, site, value, (), made)
    return Flow.start(origin)


def from_outside(thread: TracedThread, call: Call, values: Tensor, subject: Subject | None = None) -> Flow:
    """Return the flow of bad values in a tensor made from NumPy, a list or a file."""
    site, value = call.site, worst_value(values)
    made, departure = _provenance_of_tensor(thread, site, values, value)
    if departure:
        flow = departure.flow._replace(value=value)
        return flow.through(site, value, thread.phase(site), is_arithmetic=False)
    looks_like_mask = value != BadValue.NAN and _looks_like_mask(values)
    if value == BadValue.NAN:
        is_marked = made in (Made.CONSTANT, Made.IN_COLLECTION) or (
            site.op.name != "set" and _is_torchs_own(site)
        )
        kind = OriginKind.MISSING if is_marked else OriginKind.OUTSIDE
    elif made is Made.CONSTANT or (looks_like_mask and _is_mask(thread, site, values, value, made)):
        return Flow.start(Origin(OriginKind.MASK, site, value, thread.phase(site)))
    else:
        kind = OriginKind.OUTSIDE
    flow = _found_in(thread, kind, site, values, bad_mask(values), subject)
    is_lone_setting = values.dim() == 0 and made is not Made.COMPUTED
    flow.origin.may_be_mask = looks_like_mask and (
        made.is_written or is_lone_setting or _is_zeros_and_infinities(values)
    )
    flow.origin.possibly_from = _possibly_from(thread, site, value, values.shape, made)
    return flow


def from_untraced_write(
    thread: TracedThread, call: Call, operand: Tensor, values: Tensor, bad: Tensor
) -> Flow:
    """Return the flow of bad values that are in an operand of `call`, though no traced op put them there."""
    tracer, value = thread.tracer, worst_value(values)
    if collective := delivering_collective(tracer.labels, call, operand):
        return Flow.start(Origin(OriginKind.RECEIVED, collective, value, thread.phase(collective)))
    subject = tracer.names.subject_of(operand)
    looks_like_mask = value != BadValue.NAN and _looks_like_mask(values)
    # A lone -inf may be an earlier step's result, so it is a mask only if it is used as one.
    spec = call.op.spec
    is_used_as_mask = spec.selects or spec.clamps or spec.in_log_space
    if (
        looks_like_mask
        and value == BadValue.NEG_INF
        and (is_used_as_mask or _is_zeros_and_infinities(values))
    ):
        nowhere = call.site._replace(code=None, library=None, node=None)
        return Flow.start(Origin(OriginKind.MASK, nowhere, value, subject=subject))
    # If the whole program is traced, the values went round the dispatcher, and a copy is where they enter.
    enters = tracer.capture.whole_program and (call.only_moves or call.op.spec.casts)
    kind = OriginKind.OUTSIDE if enters else OriginKind.UNSEEN
    flow = _found_in(thread, kind, call.site, values, bad, subject)
    flow.origin.may_be_mask = looks_like_mask
    return flow


def relabel_if_filled_unseen(thread: TracedThread, tensor: Tensor, site: Site) -> None:
    """Stop taking a tensor that `site` reads for fresh memory, if a kernel has filled it without an op."""
    tracer, values = thread.tracer, floats(tensor)
    if values is None or (allocation := tracer.labels.allocation_of(values)) is None:
        return
    if not unwritten.has_changed(allocation, values):
        return
    tracer.labels.forget(values)
    if all_finite([values]):
        return
    flow = from_untraced_write(thread, Call(site, (), {}, None), values, values, bad_mask(values))
    if flow.origin.kind is OriginKind.UNSEEN:
        alive = (each for _, label in tracer.labels.by_storage.items() for each in label.flows)
        sources = [each for each in alive if each.is_computed and each.site.step == site.step]
        latest = max(sources, key=lambda each: each.site.clock, default=None)
        flow.origin.allocated_at = allocation.site
        flow.origin.possibly_from = latest and (
            latest.origin.possibly_from if latest.origin.allocated_at else latest.origin.site
        )
    tracer.labels.label_all(values, [flow])


def flows_in(thread: TracedThread, tensor: Tensor, site: Site) -> list[Flow]:
    """Scan a tensor and return its flows, starting one at `site` for any bad values that have no label."""
    if (values := floats(tensor)) is None or all_finite([values]):
        return []
    values, labels = values.data, thread.tracer.labels
    relabel_if_filled_unseen(thread, values, site)
    shares = labels.shares(values, values)
    if (unknown := uncovered(bad_mask(values), shares)) is not None:
        shares.append(
            (from_untraced_write(thread, Call(site, (), {}, None), values, values, unknown), unknown)
        )
        labels.label(values, shares)
    return [flow for flow, _ in shares]


def delivering_collective(labels: LabelStore, call: Call, operand: Tensor) -> Site | None:
    """Return the collective that filled an operand of `call`, if one did."""
    writes = [write.site for write in labels.writes.get(operand.untyped_storage()) or ()]
    if not writes and call.op.name == "copy":
        # Gloo reduces into a buffer of its own, and copies this rank's part out when it is waited for.
        before = [write.site for write in labels.writes.get(call.args[0].untyped_storage()) or ()][-2:-1]
        writes = [site for site in before if "reduce_scatter" in site.op.name]
    return next((site for site in reversed(writes) if site.op.schema.is_collective), None)


def _found_in(
    thread: TracedThread,
    kind: OriginKind,
    site: Site,
    values: Tensor,
    bad: Tensor,
    subject: Subject | None,
) -> Flow:
    """Start an origin that no op computed. It has no operands, so only a summary of `bad` is kept."""
    first = values[first_index(bad)]
    elements = BadElements.of(bad, first, thread.tracer.batches.samples_in(values, bad))
    origin = Origin(kind, site, worst_value(first), thread.phase(site), subject, elements=elements)
    origin.callers = _callers(thread, site)
    return Flow.start(origin)


def _provenance(thread: TracedThread, site: Site, value: BadValue, is_given: bool) -> Provenance:
    tracer = thread.tracer
    return tracer.python_values.provenance(site, value, tracer.round_trips.able_to_become(value), is_given)


def _provenance_of_tensor(thread: TracedThread, site: Site, values: Tensor, value: BadValue) -> Provenance:
    if departure := thread.tracer.round_trips.of_tensor(values, value):
        return Provenance(Made.RETURNED, departure)
    if site.op.name == "set":  # This is how torch.load brings a tensor in, and the file may be any file.
        return Provenance(Made.UNKNOWN)
    return _provenance(thread, site, value, site.direct)


def _possibly_from(
    thread: TracedThread, site: Site, value: BadValue, shape: Index, made: Made
) -> Site | None:
    departure = thread.tracer.round_trips.possible(site, value, shape) if made is Made.UNKNOWN else None
    return departure and departure.site


def _defined_by_torch(thread: TracedThread, site: Site) -> Origin | None:
    """Return an origin if a NaN constant is how a torch function, such as `logdet`, says "undefined".

    Such a function has done arithmetic before it writes the NaN. `torch.where` and the like only move values.
    """
    origin = Origin(OriginKind.COMPUTED, site, BadValue.NAN, thread.phase(site), is_defined_nan=True)
    if site.code is None and site.library is None:
        return origin if site.node is not None else None
    first = thread.tracer.tape.first_part(site)
    if first is None or first.op.moves or first.op.spec.casts or first.op.spec.brings_in:
        return None
    if site.node is None:
        thread.tracer.evidence.admit_defined_nan(origin, first)
    return origin


def _is_torchs_own(site: Site) -> bool:
    """Return whether torch's own code, and not the program's, filled a tensor with a value."""
    return not site.direct and site.op.moves and bool(site.home.code or site.home.library)


def _is_mask(thread: TracedThread, site: Site, values: Tensor, value: BadValue, made: Made) -> bool:
    """Return whether a tensor from outside that looks like a mask is one.

    Its values alone cannot tell: NumPy's log of an all-zero signal also gives nothing but -inf.
    """
    if made is Made.COMPUTED:
        return False
    is_from_torch = site.op.name == "set" or not (site.direct or thread.is_loading)
    if is_from_torch or site.library or site.code is None or made is Made.IN_COLLECTION:
        return True
    if value != BadValue.NEG_INF:
        return False
    is_fill = values.dim() == 0 and thread.tracer.python_values.assigns_item(site)
    return made.is_written or is_fill or _is_zeros_and_infinities(values)


def _is_zeros_and_infinities(values: Tensor) -> bool:
    return not values.is_complex() and bool(
        values.max().item() == 0 and ((values == 0) | values.isneginf()).all()
    )


def _looks_like_mask(values: Tensor) -> bool:
    """Return whether a tensor holds nothing but infinities, or infinities among zeros."""
    if values.is_complex():
        return False
    rest = values[values.isfinite()]
    return values.dim() == 0 or (bool((rest == 0).all()) and (len(rest) > 0 or bool((values < 0).all())))
