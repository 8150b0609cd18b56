"""Joining the explanation of an origin to the symptom that it caused.

The path between them can change the cause. A value that a selection hid from the loss, and that came back
in the gradient, is a masked branch. A mask is to blame only at the op where it did harm.
"""

from __future__ import annotations

from dataclasses import replace

from whynan.diagnosis.explain_origin import masks_written
from whynan.diagnosis.spread import spread_of
from whynan.diagnosis.turning_points import first_total, with_turning_points
from whynan.diagnosis.upstream.elements import ResultElement
from whynan.diagnosis.wording import number, op_phrase, origin_at, related_at
from whynan.graph.sites import Site, place_of
from whynan.ops.spec import Family
from whynan.results.finding import BadValue, Finding, Fix, Related
from whynan.symptoms.traced import TracedSymptom
from whynan.tracing.origins import Flow, Origin, OriginKind


def link_symptom(explained: Finding, traced: TracedSymptom, flow: Flow) -> Finding:
    origin, hops = flow.origin, flow.hops()
    finding = replace(explained, symptom=traced.symptom, samples=flow.samples or explained.samples)
    if not traced.is_fatal and traced.seen.kind != "gradient":
        finding = finding.noted("whynan does not stop for this alone, since your program may be handling it.")
    into_backward = next((at for at, hop in enumerate(hops) if hop.phase == "backward"), 0)
    is_written = origin.kind in (OriginKind.MASK, OriginKind.MISSING)
    if is_written and traced.seen.kind == "check" and not flow.saw_arithmetic:
        return _only_passed_on(finding, flow)
    if origin.kind is OriginKind.MASK:
        return _mask_did_harm(finding, flow, hops, traced.site)
    if origin.kind is OriginKind.UNWRITTEN and len(hops) > 1:
        finding = replace(finding, related=related_at(hops[1].site, "read-it"))
    if into_backward and origin.absorbers and origin.kind is not OriginKind.UNWRITTEN:
        selection = _selection_among(origin.absorbers)
        if selection is None:
            finding = _absorbed(finding, origin.absorbers[0], origin.value)
        elif origin.kind is OriginKind.COMPUTED:
            finding = _masked_branch(finding, selection, origin)
        else:
            finding = _masked_too_late(finding, selection, hops[into_backward], origin.value)
            hops = hops[into_backward:]
    if finding.cause not in ("masked-branch", "uninitialized"):
        finding = with_turning_points(finding, flow)
    if total := next(filter(None, (first_total(mask.hops()) for mask in origin.masks)), None):
        where = f"{op_phrase(total.site)} on line {_line(total.site)}"
        finding = replace(
            finding, fix=Fix(f"Leave the infinite entries out of {where}, or replace them first.")
        )
    return replace(finding, spread=spread_of(hops, finding.origin))


def as_a_consequence(
    earlier: Finding, infinity: Flow, absorber: ResultElement, later: Finding, flow: Flow
) -> Finding:
    """Return an infinity's finding, given the `later` one of an op that failed on what it left behind."""
    left = f"{op_phrase(absorber.call.site)} turned the infinity into {number(absorber.value)}"
    related = related_at(absorber.call.site, "hid-it", left)
    related += related_at(flow.origin.site, "read-it", f"because of that, {later.headline}", "consequence")
    fix = earlier.fix
    if (
        earlier.cause == "divide-by-zero" and fix
    ):  # An exact infinity is often meant, as a last sigma of 0 is.
        meant = (
            f"If the {infinity.value} is meant, treat that case apart before line {_line(flow.origin.site)}."
        )
        fix = Fix(f"{meant} Otherwise {fix.text[0].lower()}{fix.text[1:]}")
    return replace(
        earlier,
        fix=fix,
        symptom=later.symptom,
        related=earlier.related + related,
        spread=later.spread,
        notes=(*earlier.notes, *(note for note in later.notes if note not in earlier.notes)),
    )


def _line(site: Site) -> int:
    return place.line if (place := place_of(site)) else 0


def _selection_among(absorbers: list[Site]) -> Site | None:
    """Return the first op that discarded the value, as opposed to computing something finite from it.

    A slice is often just one of several parts of a tensor, so it counts only if there are no other absorbers.
    """
    sites = [site for site in absorbers if not site.op.spec.slices] or absorbers
    return next((s for s in sites if s.op.spec.selects or s.op.spec.slices or s.op.spec.discards), None)


def _absorbed(finding: Finding, absorber: Site, value: BadValue) -> Finding:
    kind = "NaN" if value == BadValue.NAN else "infinity"  # Its sign may have changed on the way.
    text = f"{op_phrase(absorber)} made the {kind} finite, but the backward pass meets it again"
    return replace(finding, related=finding.related + related_at(absorber, "hid-it", text))


def _masked_branch(finding: Finding, selection: Site, origin: Origin) -> Finding:
    value = origin.value
    detail = f"{finding.explanation} " if origin.masks else ""
    advice = "Make the operand safe before this op: mask its input too, not only its output."
    return replace(
        finding,
        cause="masked-branch",
        phase="backward",
        headline=f"{op_phrase(selection)} hides {value} from the loss, but not from the gradient",
        explanation=f"Here {finding.headline}. {detail}That element is discarded, but the backward pass "
        f"still goes through it with a gradient of 0, and 0 * {_unsigned(value)} is NaN.",
        related=related_at(selection, "hid-it") + finding.related,
        fix=finding.fix if origin.masks else Fix(advice),
        float64_avoids=finding.float64_avoids or None,
    )


def _masked_too_late(finding: Finding, selection: Site, derivative: Flow, value: BadValue) -> Finding:
    """Blame the op that computed with missing data before it was masked out. The data itself is no fault."""
    entered = () if finding.origin is None else (Related(**finding.origin.span(), role="entered"),)
    return replace(
        finding,
        cause="masked-branch",
        phase="backward",
        step=derivative.site.step,
        order=derivative.site.order,
        origin=origin_at(derivative.site),
        elements=None,
        callers=(),
        headline=f"{op_phrase(derivative.site)} computes with {value} that is masked out only afterwards",
        explanation=f"The {value} is in the data. The loss leaves it out, but this op's derivative is still "
        f"computed from it and multiplied by a gradient of 0, and 0 * {_unsigned(value)} is NaN.",
        related=related_at(selection, "hid-it") + entered,
        fix=Fix("Select the valid entries, or replace the others by 0, before this op."),
    )


def _only_passed_on(finding: Finding, flow: Flow) -> Finding:
    """Blame the line that wrote a value, since nothing has computed with it."""
    return replace(
        finding,
        headline=f"a deliberate {flow.value} was written, and is still there",
        explanation="This line writes it on purpose, and it is passed on with no arithmetic.",
        spread=spread_of(flow.hops(), finding.origin),
        fix=Fix("If that is meant, check only the other elements. Otherwise write a finite value here."),
    )


def _mask_did_harm(finding: Finding, flow: Flow, hops: list[Flow], noticed: Site) -> Finding:
    """Blame the op at which a mask that is still infinite got into the symptom.

    That is the first of the last run of ops that each made the tensor smaller, by picking or by summing.
    """
    at = len(hops) - 1
    for position in range(len(hops) - 1, 0, -1):
        if hops[position].shrank:
            at = position
        elif at < len(hops) - 1 or hops[at].shrank:
            break
    site = hops[at].site if at else noticed
    is_a_target = site.op.spec.family is Family.CLASS_LOSS
    return replace(
        finding,
        cause="infinite-constant",
        phase=hops[at].phase,
        step=site.step,
        origin=origin_at(site),
        callers=(),
        headline=f"{op_phrase(site)} took in a deliberate infinity"
        if at
        else f"a deliberate {flow.value} was used",
        explanation=f"The {flow.origin.value} was written on purpose, but this op takes it for a number."
        + (" So a target has been given probability 0." if is_a_target else ""),
        related=masks_written((flow,)),
        spread=spread_of(hops[at:], origin_at(site)),
        fix=Fix(
            "Check that the mask never covers a target."
            if is_a_target
            else "Leave the infinite entries out of this op."
        ),
    )


def _unsigned(value: BadValue) -> BadValue:
    return BadValue.INF if value == BadValue.NEG_INF else value
