"""The path from an origin to its symptom, folded to a few stops."""

from __future__ import annotations

from whynan.diagnosis.wording import op_name
from whynan.graph.sites import place_of
from whynan.results.finding import BadValue, Hop, Place
from whynan.tracing.origins import Flow

MAX_STOPS = 5
MIN_REPEATS = 3
"""Fewer passes than this are more likely steps of one expression than a loop."""


def spread_of(hops: list[Flow], origin: Place | None) -> tuple[Hop, ...]:
    """One stop per line, keeping the ends and those where the pass changes or an Inf becomes NaN."""
    stops: list[Hop] = []
    turns: set[int] = set()
    last = hops[0]
    where = (origin.file, origin.line, last.phase) if origin else None
    for hop in hops[1:]:
        op = hop.site.home.op
        turned = (hop.value == BadValue.NAN) != (last.value == BadValue.NAN) or hop.phase != last.phase
        if op.name == "backward" or (op.is_view and not turned) or (place := place_of(hop.site)) is None:
            continue
        here = (place.file, place.line, hop.phase)
        if turned or here != where:
            if stops and here == where and len(stops) - 1 not in turns:
                stops.pop()
            if turned:
                turns.add(len(stops))
            passes, _ = hop.origin.passes.get(hop.site.key, (1, 0))
            repeats = passes if passes >= MIN_REPEATS else 1
            stops.append(
                Hop(**place.span(), op=op_name(hop.site), phase=hop.phase, value=hop.value, repeats=repeats)
            )
        last, where = hop, here
    is_echo = bool(stops) and (stops[0].value == hops[0].value or hops[0].phase == "backward")
    if origin and is_echo and stops[0].span() == origin.span():
        stops, turns = stops[1:], {turn - 1 for turn in turns}  # the origin's own derivative is no news
    ranked = sorted(range(len(stops)), key=lambda at: (at not in turns and 0 < at < len(stops) - 1, at))
    return tuple(stops[at] for at in sorted(ranked[:MAX_STOPS]))
