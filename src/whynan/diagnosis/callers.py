"""The user's lines that called the function in which a bad value began."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from whynan.frames import place_at
from whynan.graph.calls import Call
from whynan.results.finding import Finding, Related
from whynan.tracing.origins import Origin


def with_callers(finding: Finding, origin: Origin, recent: Sequence[Call]) -> Finding:
    """Add the short stack. Where the origin's line serves several callers, the one at fault is related."""
    if finding.origin is None or origin.site.home.caller is None:  # A module's path says who called it.
        return finding
    places = {(place.file, place.line): place for place in (place_at(*each) for each in origin.callers)}
    places.pop((finding.origin.file, finding.origin.line), None)  # A comprehension has a frame of its own.
    finding, home = replace(finding, callers=tuple(places.values())), origin.site.home
    if not places:
        return finding
    same_line = (
        call.site for call in recent if (call.site.code, call.site.offset) == (home.code, home.offset)
    )
    if any(site.caller not in (None, home.caller) for site in same_line):
        call = Related(**finding.callers[0].span(), role="entered", mechanism="call")
        others = (
            each for each in finding.related if each.text or (each.file, each.line) != (call.file, call.line)
        )
        return replace(finding, related=(call, *others))
    return finding
