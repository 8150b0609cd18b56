"""Joining the account of an origin to the symptom that it caused."""

from __future__ import annotations

from dataclasses import replace

from whynan.diagnosis.explain_origin import masks_written, related_at
from whynan.diagnosis.spread import spread_of
from whynan.diagnosis.wording import op_phrase, origin_at
from whynan.graph.sites import Site, place_of
from whynan.ops.traits import SELECTS, SLICES
from whynan.results.finding import BadValue, Finding, Fix, Related, Symptom
from whynan.tracing.alarms import Alarm
from whynan.tracing.origins import Flow, Origin, OriginKind

_DISCARDS = SELECTS | SLICES | {"nan_to_num", "nansum", "nanmedian", "fill", "zero", "copy"}


def symptom_of(alarm: Alarm) -> Symptom:
    return Symptom(alarm.kind, alarm.text, place_of(alarm.site))


def finding_for(alarm: Alarm, flow: Flow, account: Finding) -> Finding:
    origin, hops = flow.origin, flow.hops()
    finding = replace(account, symptom=symptom_of(alarm), samples=flow.samples or account.samples)
    if not alarm.stops and alarm.kind != "gradient":
        finding = finding.noted("whynan lets the run go on, since your program may be handling this value.")
    into_backward = next((at for at, hop in enumerate(hops) if hop.phase == "backward"), 0)
    if origin.kind is OriginKind.MASK:
        return _mask_did_harm(finding, flow, hops, alarm.site)
    if origin.kind is OriginKind.UNWRITTEN and len(hops) > 1:
        finding = replace(finding, related=related_at(hops[1].site, "read-it"))
    if into_backward and origin.absorbers and origin.kind is not OriginKind.UNWRITTEN:
        selection = next((site for site in _slices_last(origin.absorbers) if site.op.name in _DISCARDS), None)
        if selection is None:
            finding = _absorbed(finding, origin.absorbers[0], origin.value)
        elif origin.kind is OriginKind.COMPUTED:
            finding = _masked_branch(finding, selection, origin)
        else:
            finding = _masked_too_late(finding, selection, hops[into_backward], origin.value)
            hops = hops[into_backward:]
    return replace(finding, spread=spread_of(hops, finding.origin))


def _slices_last(sites: list[Site]) -> list[Site]:
    """A slice of a tensor is often just one of several parts, so it counts only if nothing else does."""
    return [site for site in sites if site.op.name not in SLICES] or sites


def _absorbed(finding: Finding, absorber: Site, value: BadValue) -> Finding:
    text = (
        f"{op_phrase(absorber)} turned the {value} into a finite value, but the backward pass meets it again"
    )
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
        f"still goes through it with a gradient of 0, and 0 * {value.lstrip('-')} is NaN.",
        related=related_at(selection, "hid-it") + finding.related,
        fix=finding.fix if origin.masks else Fix(advice),
        float64_avoids=finding.float64_avoids or None,
    )


def _masked_too_late(finding: Finding, selection: Site, derivative: Flow, value: BadValue) -> Finding:
    """Missing data is no fault. The op that computes with it before it is masked out is."""
    entered = () if finding.origin is None else (Related(**finding.origin.span(), role="entered"),)
    return replace(
        finding,
        cause="masked-branch",
        phase="backward",
        step=derivative.site.step,
        order=derivative.site.order,
        origin=origin_at(derivative.site),
        elements=None,
        headline=f"{op_phrase(derivative.site)} computes with {value} that is masked out only afterwards",
        explanation=f"The {value} is in the data. The loss leaves it out, but this op's derivative is still "
        f"computed from it and multiplied by a gradient of 0, and 0 * {value.lstrip('-')} is NaN.",
        related=related_at(selection, "hid-it") + entered,
        fix=Fix("Select the valid entries, or replace the others by 0, before this op."),
    )


def _mask_did_harm(finding: Finding, flow: Flow, hops: list[Flow], noticed: Site) -> Finding:
    """An infinity that stayed one does harm where it is picked out, or summed, on its way to the symptom."""
    at = len(hops) - 1
    for position in range(len(hops) - 1, 0, -1):
        if hops[position].shrank:
            at = position
        elif at < len(hops) - 1 or hops[at].shrank:
            break
    site = hops[at].site if at else noticed
    return replace(
        finding,
        cause="infinite-constant",
        phase=hops[at].phase,
        step=site.step,
        origin=origin_at(site),
        headline=f"{op_phrase(site)} took in a deliberate infinity"
        if at
        else f"a deliberate {flow.value} was used",
        explanation=f"The {flow.origin.value} was written to rule an entry out, but that entry is used. "
        "In a loss this means that a target has been given probability 0.",
        related=masks_written((flow,)),
        spread=spread_of(hops[at:], origin_at(site)),
        fix=Fix("Check that the mask never covers a target, or leave masked entries out of this op."),
    )
