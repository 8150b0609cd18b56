"""The path from an origin to its symptom, folded to a few stops."""

from __future__ import annotations

from whynan.diagnosis.wording import op_name
from whynan.results.finding import Hop, Place
from whynan.tracing.places import place_of
from whynan.tracing.sources import Flow

MOST_STOPS = 5
LEAST_REPEATS = 5
"""Fewer passes than this are more likely steps of one expression than a loop."""


def spread_of(hops: list[Flow], origin: Place | None) -> tuple[Hop, ...]:
    """One stop per line. Those where the value or the pass changes are kept, and the first and last."""
    stops: list[Hop] = []
    changes: set[int] = set()
    last = hops[0]
    where = (origin.file, origin.line, last.phase) if origin else None
    for hop in hops[1:]:
        if (place := place_of(hop.site)) is None or hop.site.home.op.name == "backward":
            continue
        changed = hop.value != last.value or hop.phase != last.phase
        if changed or (place.file, place.line, hop.phase) != where:
            passes = hop.source.passes[hop.site.key, hop.site.op.name]
            repeats = passes if passes >= LEAST_REPEATS else 1
            stop = Hop(
                **place.span(), op=op_name(hop.site), phase=hop.phase, value=hop.value, repeats=repeats
            )
            if stops and (place.file, place.line, hop.phase) == where:
                stops.pop()
            if changed:
                changes.add(len(stops))
            stops.append(stop)
        last, where = hop, (place.file, place.line, hop.phase)
    ranked = sorted(range(len(stops)), key=lambda at: (at not in changes and 0 < at < len(stops) - 1, at))
    return tuple(stops[at] for at in sorted(ranked[:MOST_STOPS]))
