"""Explaining an origin by itself: what made the bad value, and why. The symptom has no part in it."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from whynan.diagnosis import derivatives
from whynan.diagnosis.failing_op import FailingOp
from whynan.diagnosis.rules import diagnose
from whynan.diagnosis.upstream import precursors
from whynan.diagnosis.wording import called_spec, dtype_name, number, op_name, op_phrase, origin_at
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site, place_of, scope_of
from whynan.ops.spec import Family
from whynan.reports.terminal import describe_subject
from whynan.results.finding import Elements, Finding, Fix, Layer, Operand, Related, Role, Subject
from whynan.tracing.elements import BadElements
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.values import Index

MAX_LAYERS = 40
MAX_MASK_LINES = 3


def explain_origin(origin: Origin) -> Finding:
    """Return a finding with everything but the symptom, the spread and the edits."""
    site, evidence, bad = origin.site, origin.evidence, origin.elements
    if origin.exported:
        return replace(origin.exported.finding, step=site.step)
    if bad is None and evidence is not None:
        bad = BadElements.of(evidence.bad, evidence.result, origin.batch)
    finding = Finding(
        headline="",
        phase=origin.phase,
        order=max(site.order, 1),
        step=site.step,
        origin=origin_at(site),
        layers=_layers(site) if origin.kind is OriginKind.COMPUTED else (),
    )
    if origin.is_defined_nan:
        return _explain_defined_nan(finding, origin)
    if bad is not None:
        finding = replace(finding, elements=elements_of(bad), samples=bad.samples)
    if bad is not None and evidence is not None:
        # A pointwise call that was cut down has only the one element.
        return _explain_computed(
            finding, origin, evidence, bad.index if evidence.call.outputs()[evidence.output].dim() else ()
        )
    if origin.kind is OriginKind.UNWRITTEN:
        return _explain_uninitialized(finding, site)
    if origin.kind in (OriginKind.RECEIVED, OriginKind.UNSEEN):
        return _explain_untraced(finding, origin)
    return _explain_input(finding, origin)


def elements_of(bad: BadElements) -> Elements:
    dtype, result = dtype_name(bad.dtype), number(bad.first)
    return Elements(
        count=bad.count, shape=bad.shape, dtype=dtype, index=bad.index, result=result, grid=bad.grid
    )


def related_at(site: Site, role: Role, text: str = "") -> tuple[Related, ...]:
    place = place_of(site)
    return () if place is None else (Related(**place.span(), role=role, text=text),)


def masks_written(masks: tuple[Flow, ...]) -> tuple[Related, ...]:
    """Return the lines that wrote these deliberate infinities."""
    related: list[Related] = []
    for origin in (flow.origin for flow in masks):
        if origin.exported and origin.exported.finding.origin:
            related.append(Related(**origin.exported.finding.origin.span(), role="wrote-the-mask"))
        else:
            is_visible = origin.site.direct and not origin.site.library
            text = "" if is_visible else f"{op_phrase(origin.site)} wrote {origin.value}"
            related += related_at(origin.site, "wrote-the-mask", text)
    return tuple({(place.file, place.line): place for place in related}.values())


def _explain_computed(finding: Finding, origin: Origin, evidence: Evidence, index: Index) -> Finding:
    """Explain a value that an op computed: diagnose the element at `index`, and find its precursors.

    If the op is part of one of autograd's derivative formulas, the finding speaks of the forward op that the
    user wrote.
    """
    assert finding.elements is not None
    site = origin.site
    failing = FailingOp(origin, evidence, evidence.call, index)
    in_formula = site.node is not None and site.code is None and site.library is None
    diagnosis = derivatives.diagnose_derivative(failing) if in_formula else diagnose(failing)
    visible = derivatives.forward_op(failing) if in_formula else failing
    is_about_one_element = diagnosis.cause != "empty-reduction" and failing.spec.family is not Family.SOFTMAX
    elements = replace(
        finding.elements, operands=tuple(_operands_to_show(visible) if is_about_one_element else ())
    )
    behind = precursors.find_precursors(
        evidence, diagnosis.bad_operand, site, at_an_edge=diagnosis.cause != "overflow"
    )
    if behind.unwritten is not None:
        garbage = _explain_uninitialized(
            replace(finding, elements=None, samples=None, layers=()), behind.unwritten
        )
        return replace(garbage, related=related_at(site, "read-it", diagnosis.headline))
    related, notes = masks_written(origin.masks) + behind.related, []
    if diagnosis.cause == "infinite-constant" and not any(flow.origin.site.direct for flow in origin.masks):
        related += _boolean_masks(evidence, site)
    if in_formula:
        operands = (*elements.operands, *derivatives.operands_shown(failing, visible))
        result = elements.result if evidence.leaving is None else number(evidence.leaving.item())
        elements = replace(elements, operands=operands, result=f"gradient {result}", value=result)
        if (selection := derivatives.zeroed_by(failing)) is not None:
            text = f"{op_phrase(selection)} masks it out afterwards, which does not help: 0 * inf is NaN"
            related += related_at(selection, "hid-it", text)
    if origin.elements is not None and not (in_formula and evidence.forward is None):
        notes.append("Its operands had left the evidence budget; a larger one would show what made them.")
    if origin.subject:
        notes.append(f"The optimizer was updating {origin.subject.name}.")
    if in_formula and evidence.forward is None and site.home.clock and site.home.op.func:
        notes.append(
            "The forward operands had left the evidence budget; a larger one would show what made them."
        )
    avoids = None
    if diagnosis.cause in ("domain", "divide-by-zero", "singular-gradient", "overflow"):
        avoids = failing.float64_avoids
        if avoids and not (behind.lost_precision or diagnosis.cause in ("overflow", "singular-gradient")):
            avoids = None  # Other rounding may have moved the operand off the exact point by chance.
    return replace(
        finding,
        cause=diagnosis.cause,
        headline=diagnosis.headline,
        explanation=diagnosis.explanation,
        elements=elements,
        related=related,
        float64_avoids=avoids,
        fix=Fix(diagnosis.advice),
        notes=tuple(notes),
    )


def _boolean_masks(evidence: Evidence, origin: Site) -> tuple[Related, ...]:
    """Return the lines that made a boolean mask, for infinities that torch itself wrote from it."""
    lines: dict[tuple[str, int], Related] = {}
    for call in evidence.ancestors:
        if any(output.dtype == torch.bool for output in call.outputs()):
            lines |= {(place.file, place.line): place for place in related_at(call.site, "wrote-the-mask")}
    if here := place_of(origin):
        lines.pop((here.file, here.line), None)
    return tuple(lines.values())[-MAX_MASK_LINES:]


def _operands_to_show(failing: FailingOp | None) -> list[Operand]:
    if failing is None or failing.call.only_moves or failing.call.site.home is not failing.call.site:
        return []
    named = [(failing.names[o.argument], o.value) for o in failing.operands if o.value is not None]
    if failing.spec.factors:
        return [Operand("largest term", " * ".join(number(value) for _, value in named))] if named else []
    among = "" if failing.call.op.pointwise else "an element of "
    shown = (Operand(among + name.text, number(value)) for name, value in named if not name.is_literal)
    return list(dict.fromkeys(shown))


def _explain_defined_nan(finding: Finding, origin: Origin) -> Finding:
    """Explain a NaN that torch wrote itself, as its way of saying that there is no answer."""
    op = op_name(origin.site)
    if origin.site.node is not None:
        headline, explanation = (
            f"{op} has no derivative here",
            "Torch defines its gradient as NaN at this point.",
        )
        return replace(finding, cause="singular-gradient", headline=headline, explanation=explanation)
    if (known := called_spec(origin.site).known_failure) and known.value is origin.value:
        headline, fix = f"{op} was given {known.given}", Fix(known.advice)
        return replace(finding, cause=known.cause, headline=headline, explanation=known.explanation, fix=fix)
    explanation = f"Torch defines {op} as NaN for these operands."
    return replace(finding, cause="infeasible", headline=f"{op} has no answer here", explanation=explanation)


def _explain_uninitialized(finding: Finding, allocation: Site) -> Finding:
    return replace(
        finding,
        cause="uninitialized",
        phase="forward" if allocation.node is None else "backward",
        step=allocation.step,
        origin=origin_at(allocation),
        headline=f"memory from {op_name(allocation)} was read before it was written",
        explanation="This line allocates memory without filling it, and no op wrote the bad elements later. "
        "They hold leftovers, unless a custom kernel, which whynan cannot see, wrote them.",
        fix=Fix("Initialize it: use zeros, or an nn.init function on every parameter and buffer."),
    )


def _explain_input(finding: Finding, origin: Origin) -> Finding:
    """Explain a value that the program wrote or brought in, and that no op computed."""
    if origin.kind is OriginKind.MASK:
        return replace(
            finding, cause="infinite-constant", headline=f"a deliberate {origin.value} was written"
        )
    if origin.kind is OriginKind.MISSING:
        headline = "a NaN that was written on purpose was used as a number"
        explanation = (
            "The NaN is a constant of the program, such as marks a missing value, and this line puts it in a "
            "tensor. It was not masked out before the arithmetic."
        )
        advice = "Select the valid entries before computing with them."
    elif finding.elements is None:
        headline = f"{op_phrase(origin.site)} was given {origin.value} as a Python number"
        explanation = "No torch op made it: it came from Python or NumPy."
        if not origin.site.direct:
            explanation = "No torch op made it: it came from Python or NumPy, or is a constant inside torch."
        advice = "Check how the numbers that this line uses are computed."
        if origin.phase == "optimizer":
            headline = f"a setting of the optimizer is {origin.value}"
            advice = "Check the learning rate and its schedule, then the optimizer's other settings."
    else:
        headline = f"{origin.value} came in from outside torch" + (
            f", in {origin.subject.name}" if origin.subject else ""
        )
        explanation = "No torch op made it: it was already in the data that this line brings in."
        advice = "Find it with np.isfinite where the data is made, and drop or impute it there."
    if origin.possibly_from and (left := place_of(origin.possibly_from)):
        explanation = (
            "It came from Python or NumPy, where whynan cannot follow it. Possibly it is the bad value that "
            f"left torch at {os.path.basename(left.file)}:{left.line}, but only the timing suggests that."
        )
    return replace(finding, cause="bad-input", headline=headline, explanation=explanation, fix=Fix(advice))


def _explain_untraced(finding: Finding, origin: Origin) -> Finding:
    """Say what was seen of a value whose making was not traced. No line is blamed."""
    if origin.kind is OriginKind.RECEIVED:
        headline = f"{origin.value} arrived from another rank"
        explanation = f"The collective {origin.site.op.name} delivered it; no op on this rank made it."
        related = related_at(origin.site, "entered")
        finding = replace(finding, unexplained="received")
    else:
        finding = replace(finding, subject=(subject := origin.subject or Subject("tensor")))
        headline = f"{describe_subject(subject)} already held {origin.value}"
        explanation = (
            "No traced op put it there, so whynan blames no line. It was there before tracing began, "
            "or was written behind torch's back: through NumPy, by assigning to .data, or by a custom kernel."
        )
        related = related_at(origin.site, "read-it", "the first op to read it") if origin.site.op.func else ()
    return replace(finding, origin=None, headline=headline, explanation=explanation, related=related)


def _layers(site: Site) -> tuple[Layer, ...]:
    """Return the modules on the way to the origin, with their siblings."""
    if (scope := scope_of(site)) is None:
        return ()
    path, every = scope.path(), {each.path: each.kind.__name__ for each in scope.layout.members().values()}
    on_the_way = {name for name in every if not name or f"{path}.".startswith(f"{name}.")}
    near = [name for name in every if name.rpartition(".")[0] in on_the_way]
    shown = on_the_way | set(near[:MAX_LAYERS])
    return tuple(Layer(name, kind) for name, kind in every.items() if name in shown)
