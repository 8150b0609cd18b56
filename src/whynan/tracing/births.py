"""The ways in which an origin begins."""

from __future__ import annotations

import cmath
import linecache
import math
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site, library_of, place_of
from whynan.ops.traits import BRINGS_IN, CASTS
from whynan.results.finding import BadValue
from whynan.torch_internals.autograd import current_node
from whynan.tracing import collectives, round_trips
from whynan.tracing.graph import ORIGINS
from whynan.tracing.labels import Share
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.values import Index, bad_mask, first_index, floats, has_nan, worst_value

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

_SPELLED = re.compile(r"(?<![a-z])(n?inf|infinity|infty|nan)(?![a-z])(?!_to_num)", re.IGNORECASE)
_MASK_WORDS = re.compile(r"mask|bias|best|bound|limit|neg|fill|pad|min|max", re.IGNORECASE)
_NOT_VALUES = ("p", "ord", "min", "max")


def computed(
    mode: TracingMode, call: Call, at: int, bad: Tensor, masks: tuple[Flow, ...] = ()
) -> list[Share]:
    """Origins for the new bad elements of an output. NaN and Inf get one each: either may be harmless."""
    output = floats(call.outputs()[at])
    assert output is not None
    if call.site.node is not None and (echoes := _echoes(bad)):
        return echoes
    nan = output.isnan() & bad if has_nan(output) else None
    shares = []
    for mask in [bad] if nan is None else [nan, bad & ~nan]:
        if mask.any():
            origin = _origin(mode, OriginKind.COMPUTED, call, at, output, mask)
            if origin.phase == "optimizer":  # one parameter tells for all that fail in this way
                first = mode.failed_updates.setdefault(origin.key, origin)
                if first is not origin:
                    shares.append((Flow.start(first), mask))
                    continue
            origin.masks = masks
            origin.is_log_of_mask = call.op.name == "log" and _is_zeros_and_infinities(output)
            if origin.phase == "optimizer":
                origin.subject = next(filter(None, map(mode.tracer.names.of, call.written())), "")
            origin.batch = mode.batch or mode.tracer.batches.identify(call.inputs(), call.site.clock)
            if call.site.node is None and torch.is_grad_enabled():
                mode.nodes.newest_origins.append(origin)
            mode.tracer.archive.admit(mode, origin)
            shares.append((Flow.start(origin), mask))
    return shares


def _echoes(bad: Tensor) -> list[Share]:
    """Where an op's value was bad, its bad derivative is the same fault and not a new one."""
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
    numbers = (v for name, v in call.operands() if isinstance(v, float | complex) and name not in _NOT_VALUES)
    return next((number for number in numbers if not cmath.isfinite(number)), None)


def from_number(mode: TracingMode, call: Call) -> Flow | None:
    """The flow of a NaN or Inf that an op was given as a Python number."""
    number = _bad_number(call)
    if number is None:
        return None
    value = BadValue.of(math.nan if cmath.isnan(number) else math.copysign(math.inf, number.real))
    if returning := _returning(mode, call.site, value, (), 1, call.only_moves):
        return returning
    if value == BadValue.NAN and call.only_moves and _is_torchs_own(mode, call.site):
        origin = Origin(OriginKind.COMPUTED, call.site, value, mode.phase(call.site))
        mode.tracer.archive.admit_defined(origin)
        return Flow.start(origin)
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
    return Flow.start(Origin(kind, call.site, value, mode.phase(call.site)))


def brought_in(mode: TracingMode, call: Call, at: int, values: Tensor, subject: str = "") -> Flow:
    """The flow of bad values in a tensor made from NumPy, a list or a file."""
    value = worst_value(values)
    bad = bad_mask(values)
    is_mask_like = (
        value != BadValue.NAN and _looks_like_mask(values) and _may_be_meant(mode, call.site, value)
    )
    if returning := _returning(mode, call.site, value, values.shape, int(bad.count_nonzero()), is_mask_like):
        return returning.through(call.site, value, mode.phase(call.site), works=False)
    is_literal = call.op.name != "set" and _is_spelled(call.site)
    if is_mask_like or (is_literal and value != BadValue.NAN):
        return Flow.start(Origin(OriginKind.MASK, call.site, value, mode.phase(call.site)))
    origin = _origin(mode, OriginKind.MISSING if is_literal else OriginKind.OUTSIDE, call, at, values, bad)
    origin.subject = subject
    mode.tracer.archive.settle(origin)
    return Flow.start(origin)


def unseen(mode: TracingMode, call: Call, home: Tensor, values: Tensor, bad: Tensor) -> Flow:
    """The flow of bad values found in the operand `home`, which no traced op put there."""
    tracer = mode.tracer
    if collective := collectives.deliverer(tracer.labels, call, home):
        return Flow.start(
            Origin(OriginKind.RECEIVED, collective, worst_value(values), mode.phase(collective))
        )
    if worst_value(values) != BadValue.NAN and _looks_like_mask(values):
        nowhere = call.site._replace(code=None, library=None, node=None)
        return Flow.start(
            Origin(OriginKind.MASK, nowhere, worst_value(values), subject=tracer.names.of(home))
        )
    # When the whole program is traced, they came round the dispatcher, and a copy is how they come in.
    enters = tracer.sees_everything and (call.only_moves or call.op.name in CASTS)
    origin = _origin(mode, OriginKind.OUTSIDE if enters else OriginKind.UNSEEN, call, 0, values, bad)
    origin.subject = tracer.names.of(home)
    origin.batch = mode.batch
    tracer.archive.settle(origin)
    return Flow.start(origin)


def _origin(mode: TracingMode, kind: OriginKind, call: Call, at: int, values: Tensor, bad: Tensor) -> Origin:
    first = values[first_index(bad)].clone()
    evidence = Evidence(call, at, bad, first, mode.tracer.labels.writes)
    return Origin(kind, call.site, worst_value(first), mode.phase(call.site), evidence=evidence)


def _returning(
    mode: TracingMode, site: Site, value: BadValue, shape: Index, count: int, is_mask_like: bool
) -> Flow | None:
    flow = round_trips.returning(mode.tracer.escaped, site, value, shape, count, is_mask_like)
    return None if flow is None or _is_spelled(site) else flow


def _is_torchs_own(mode: TracingMode, site: Site) -> bool:
    """Return whether a NaN constant is how a torch function, such as `logdet`, says "undefined".

    Such a function has done arithmetic before it writes the NaN. `torch.where` and the like only move values.
    """
    if site.code is None and site.library is None:
        return site.node is not None
    first = mode.tracer.tape.first_part(site)
    return first is not None and not (first.op.moves or first.op.name in CASTS | BRINGS_IN)


def _is_spelled(site: Site) -> bool:
    """Whether the line itself says inf or nan."""
    place = library_of(site) or place_of(site)
    if place is None or not site.direct:
        return place is not None and site.op.moves
    return bool(_SPELLED.search(place.source.partition("#")[0]))


def _may_be_meant(mode: TracingMode, site: Site, value: BadValue) -> bool:
    """A lone infinity, or a silent clip's logarithm, looks like a mask too. The code around it tells."""
    place = place_of(site)
    is_torchs_own = not (site.direct or mode.fetching)
    if (
        place is None
        or site.library
        or is_torchs_own
        or site.op.name == "set"
        or _MASK_WORDS.search(place.source)
    ):
        return True
    in_file = any(_SPELLED.search(line) for line in linecache.getlines(place.file))
    return value == BadValue.NEG_INF and in_file and not mode.fetching


def _is_zeros_and_infinities(values: Tensor) -> bool:
    return not values.is_complex() and bool(values.max() == 0 and ((values == 0) | values.isneginf()).all())


def _looks_like_mask(values: Tensor) -> bool:
    """Whether infinities stand alone, or among zeros."""
    if values.is_complex():
        return False
    rest = values[values.isfinite()]
    return values.dim() == 0 or (bool((rest == 0).all()) and (len(rest) > 0 or bool((values < 0).all())))
