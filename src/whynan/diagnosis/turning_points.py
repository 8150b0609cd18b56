"""The lines between an origin and its symptom at which a bad value got worse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from whynan.diagnosis.wording import op_phrase, related_at
from whynan.ops.spec import Reduction
from whynan.results.finding import BadValue, Finding, Fix, Related
from whynan.tracing.origins import Flow, OriginKind

_NO_VALUE = {"*": "0 * inf", "+": "inf - inf", "-": "inf - inf", "/": "inf / inf"}


def with_turning_points(finding: Finding, flow: Flow) -> Finding:
    """Add the line where missing data or a sentinel first does harm, and the one where Inf turns into NaN."""
    origin, hops = flow.origin, [hop for hop in flow.hops() if hop.phase != "backward"]
    found: list[Related] = []
    if origin.kind in (OriginKind.OUTSIDE, OriginKind.MISSING) and origin.phase != "optimizer":
        first = next((hop for hop in hops[1:] if hop.saw_arithmetic), None)
        if first is not None and finding.subject is None:
            text = f"{op_phrase(first.site)} takes the {origin.value} for a number, and passes it on"
            found += related_at(first.site, "read-it", text, "first-harm")
            if origin.kind is OriginKind.MISSING and first.site.op.spec.reduction and found:
                where = f"{op_phrase(first.site)} on line {found[0].line}"
                advice = (
                    f"Leave the marked entries out of {where}, as nanmean does, and fill them in afterwards."
                )
                finding = replace(finding, fix=Fix(advice))
    for mask in origin.masks:
        if total := first_total(mask.hops()):
            text = f"{op_phrase(total.site)} takes the {mask.origin.value} for a number, and passes it on"
            found += related_at(total.site, "read-it", text, "first-harm")
    turn = next((hop for hop in hops[1:] if hop.value == BadValue.NAN != origin.value), None)
    if turn is not None:
        how = f", as {formula} has no value" if (formula := _NO_VALUE.get(turn.site.op.spec.symbol)) else ""
        found += related_at(turn.site, "read-it", f"{op_phrase(turn.site)} turns it into NaN{how}", "to-nan")
        if finding.cause == "overflow" and turn.site.op.spec.symbol == "*" and finding.fix and found:
            hint = f"If the 0 on line {found[-1].line} is a mask, apply it before the op that overflows."
            finding = replace(finding, fix=replace(finding.fix, text=f"{finding.fix.text} {hint}"))
    by_line = {(each.file, each.line): each for each in found}
    for place in (finding.origin, *finding.related):
        by_line.pop((place.file, place.line) if place else ("", 0), None)
    return replace(finding, related=(*finding.related, *by_line.values()))


def first_total(hops: Sequence[Flow]) -> Flow | None:
    """Return the first op that added a deliberate infinity up with other elements, as a mean does."""
    return next((hop for hop in hops[1:] if hop.site.op.spec.reduction is Reduction.SUM), None)
