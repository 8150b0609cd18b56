"""The ways in which bad values first appear: from an op, a Python number, outside data or an unseen write."""

from __future__ import annotations

import cmath
import math
import re

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site, library_of, place_of
from whynan.results.finding import BadValue, Subject
from whynan.sources import source_lines
from whynan.torch_internals.autograd import current_node
from whynan.tracing.elements import BadElements
from whynan.tracing.labels import LabelStore, Share, uncovered
from whynan.tracing.nodes import ORIGINS
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.tracing.samples import Batch
from whynan.tracing.thread import TracedThread
from whynan.values import Index, all_finite, bad_mask, first_index, floats, worst_value

_SPELLED = re.compile(r"(?<![a-z])(n?inf|infinity|infty|nan)(?![a-z])(?!_to_num)", re.IGNORECASE)
_MASK_WORDS = re.compile(r"mask|bias|best|bound|limit|neg|fill|pad|min|max", re.IGNORECASE)
_NOT_VALUES = ("p", "ord", "min", "max")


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
            origin.masks = masks
            origin.is_log_of_mask = call.op.name == "log" and _is_zeros_and_infinities(output)
            origin.batch = _batch_of(thread, origin, call)
            if call.site.node is None and torch.is_grad_enabled():
                thread.nodes.newest_origins.append(origin)
            thread.tracer.evidence.admit(origin, thread.backward, thread.tracer.own_work)
            shares.append((Flow.start(origin), mask))
    return shares


def _batch_of(thread: TracedThread, origin: Origin, call: Call) -> Batch | None:
    """Return the running batch, if the result's rows can be its rows. A weight's may match by chance."""
    if origin.phase in ("data", "optimizer") or not (call.site.node is None or call.site.home.op.pointwise):
        return None
    return thread.batch or thread.tracer.batches.identify(call.inputs(), call.site.clock)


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
    if returning := _returning(thread, call.site, value, (), 1, call.only_moves):
        return returning
    if value == BadValue.NAN and call.only_moves and (defined := _defined_by_torch(thread, call.site)):
        return Flow.start(defined)
    deliberate = (
        value == BadValue.NEG_INF or (call.only_moves and value == BadValue.INF) or _is_spelled(call.site)
    )
    kind = (
        OriginKind.OUTSIDE
        if not deliberate
        else OriginKind.MISSING
        if value == BadValue.NAN
        else OriginKind.MASK
    )
    return Flow.start(Origin(kind, call.site, value, thread.phase(call.site)))


def from_outside(thread: TracedThread, call: Call, values: Tensor, subject: Subject | None = None) -> Flow:
    """Return the flow of bad values in a tensor made from NumPy, a list or a file."""
    value = worst_value(values)
    bad = bad_mask(values)
    is_mask_like = (
        value != BadValue.NAN and _looks_like_mask(values) and _may_be_meant(thread, call.site, value)
    )
    if returning := _returning(
        thread, call.site, value, values.shape, int(bad.count_nonzero()), is_mask_like
    ):
        return returning.through(call.site, value, thread.phase(call.site), is_arithmetic=False)
    is_literal = call.op.name != "set" and _is_spelled(call.site)
    if is_mask_like or (is_literal and value != BadValue.NAN):
        return Flow.start(Origin(OriginKind.MASK, call.site, value, thread.phase(call.site)))
    kind = OriginKind.MISSING if is_literal else OriginKind.OUTSIDE
    return _found_in(thread, kind, call.site, values, bad, subject, None)


def from_untraced_write(
    thread: TracedThread, call: Call, operand: Tensor, values: Tensor, bad: Tensor
) -> Flow:
    """Return the flow of bad values that are in an operand of `call`, though no traced op put them there."""
    tracer, value = thread.tracer, worst_value(values)
    if collective := delivering_collective(tracer.labels, call, operand):
        return Flow.start(Origin(OriginKind.RECEIVED, collective, value, thread.phase(collective)))
    subject = tracer.names.subject_of(operand)
    if value != BadValue.NAN and _looks_like_mask(values):
        nowhere = call.site._replace(code=None, library=None, node=None)
        return Flow.start(Origin(OriginKind.MASK, nowhere, value, subject=subject))
    # If the whole program is traced, the values went round the dispatcher, and a copy is where they enter.
    enters = tracer.capture.whole_program and (call.only_moves or call.op.spec.casts)
    kind = OriginKind.OUTSIDE if enters else OriginKind.UNSEEN
    has_rows = thread.phase(call.site) == "forward" or (call.site.node and call.site.home.op.pointwise)
    return _found_in(thread, kind, call.site, values, bad, subject, thread.batch if has_rows else None)


def flows_in(thread: TracedThread, tensor: Tensor, site: Site) -> list[Flow]:
    """Scan a tensor and return its flows, starting one at `site` for any bad values that have no label."""
    if (values := floats(tensor)) is None or all_finite([values]):
        return []
    values, labels = values.data, thread.tracer.labels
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
    batch: Batch | None,
) -> Flow:
    """Start an origin that no op computed. It has no operands, so only a summary of `bad` is kept."""
    first = values[first_index(bad)]
    elements = BadElements.of(bad, first, batch)
    return Flow.start(Origin(kind, site, worst_value(first), thread.phase(site), subject, elements=elements))


def _returning(
    thread: TracedThread, site: Site, value: BadValue, shape: Index, count: int, is_mask_like: bool
) -> Flow | None:
    flow = thread.tracer.round_trips.returning(site, value, shape, count, is_mask_like)
    return None if flow is None or _is_spelled(site) else flow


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


def _is_spelled(site: Site) -> bool:
    """Return whether the line itself says inf or nan."""
    place = library_of(site) or place_of(site)
    if place is None or not site.direct:
        return place is not None and site.op.moves
    return bool(_SPELLED.search(place.source.partition("#")[0]))


def _may_be_meant(thread: TracedThread, site: Site, value: BadValue) -> bool:
    """Return whether infinities that look like a mask may have been written as one.

    The values cannot tell: NumPy's log of an all-zero signal also gives nothing but -inf. So this reads the
    text of the line and of its file.
    """
    place = place_of(site)
    is_torchs_own = not (site.direct or thread.is_loading)
    if (
        place is None
        or site.library
        or is_torchs_own
        or site.op.name == "set"
        or _MASK_WORDS.search(place.source)
    ):
        return True
    in_file = any(_SPELLED.search(line) for line in source_lines(place.file) or ())
    return value == BadValue.NEG_INF and in_file and not thread.is_loading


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
