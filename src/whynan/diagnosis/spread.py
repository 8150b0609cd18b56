"""The path from an origin to its symptom, folded to a few hops."""

from __future__ import annotations

from whynan.diagnosis.wording import op_name
from whynan.graph.sites import place_of
from whynan.results.finding import BadValue, Hop, Place
from whynan.tracing.origins import Flow

MAX_HOPS = 5
MIN_REPEATS = 3
"""Fewer passes than this are more likely steps of one expression than a loop."""


def spread_of(hops: list[Flow], origin: Place | None) -> tuple[Hop, ...]:
    """Return at most MAX_HOPS hops to show, about one for each line that the value passed.

    A turning point is a hop at which the phase changes, or an Inf becomes a NaN or the reverse. Turning
    points and the two ends are kept first, and then the earliest of the others.
    """
    shown: list[Hop] = []
    turning_points: set[int] = set()
    last = hops[0]
    where = (origin.file, origin.line, last.phase) if origin else None
    for hop in hops[1:]:
        op = hop.site.home.op
        turned = (hop.value == BadValue.NAN) != (last.value == BadValue.NAN) or hop.phase != last.phase
        if op.name == "backward" or (op.is_view and not turned) or (place := place_of(hop.site)) is None:
            continue
        # The engine adds gradients up under whichever node ran last, and a node that moves makes no NaN.
        is_a_sum = turned and hop.site.node is not None and hop.site.op.name == "add" and op.name != "add"
        if turned and hop.phase == last.phase == "backward" and (op.is_view or op.moves) and not is_a_sum:
            continue
        name = "sum of gradients" if is_a_sum and (op.is_view or op.moves) else op_name(hop.site)
        here = (place.file, place.line, hop.phase)
        if turned or here != where:
            if shown and here == where and len(shown) - 1 not in turning_points:
                shown.pop()
            if turned:
                turning_points.add(len(shown))
            passes, _ = hop.origin.visits.get(hop.site.key, (1, 0))
            repeats = passes if passes >= MIN_REPEATS else 1
            shown.append(Hop(**place.span(), op=name, phase=hop.phase, value=hop.value, repeats=repeats))
        last, where = hop, here
    # Leave out a first hop that is the origin's own expression, unless the value changed there.
    adds_nothing = bool(shown) and (shown[0].value == hops[0].value or hops[0].phase == "backward")
    if origin and adds_nothing and shown[0].span() == origin.span():
        shown, turning_points = shown[1:], {turn - 1 for turn in turning_points}
    ranked = sorted(
        range(len(shown)), key=lambda at: (at not in turning_points and 0 < at < len(shown) - 1, at)
    )
    return tuple(shown[at] for at in sorted(ranked[:MAX_HOPS]))
