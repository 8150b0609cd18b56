"""The account of a source by itself: what made it, and why. It does not depend on the symptom."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from whynan.diagnosis import derivatives, precursors
from whynan.diagnosis.points import PRODUCTS
from whynan.diagnosis.rules import judge
from whynan.diagnosis.scene import Scene
from whynan.diagnosis.wording import dtype_name, is_literal, number, op_name, op_phrase, origin_at
from whynan.results.finding import Elements, Finding, Fix, Layer, Operand, Related, Role
from whynan.tracing.batches import guilty_samples
from whynan.tracing.evidence import Evidence
from whynan.tracing.places import module_path, place_of, plain_path, running_modules, unwrapped
from whynan.tracing.sites import Site
from whynan.tracing.sources import Flow, Kind, Source
from whynan.tracing.values import first_index

GRID_ROWS, GRID_COLUMNS = 16, 48
MOST_LAYERS = 40
MOST_MASK_LINES = 3


def account_for(source: Source) -> Finding:
    site, evidence = source.site, source.evidence
    finding = Finding(
        headline="",
        phase=source.phase,
        order=max(site.order, 1),
        step=site.step,
        origin=origin_at(site),
        elements=_elements(evidence) if evidence else None,
        samples=guilty_samples(evidence.bad, source.batch) if evidence and _has_rows(source) else None,
        layers=_layers(site) if source.kind is Kind.COMPUTED else (),
    )
    if source.kind is Kind.COMPUTED:
        return _computed(finding, source, evidence) if evidence else _defined(finding, source)
    if source.kind is Kind.UNWRITTEN:
        return _uninitialized(finding, site)
    if source.kind in (Kind.RECEIVED, Kind.UNSEEN):
        return _unknown(finding, source)
    return _given(finding, source)


def related_at(site: Site, role: Role, text: str = "") -> tuple[Related, ...]:
    place = place_of(site)
    return () if place is None else (Related(**place.span(), role=role, text=text),)


def masks_written(masks: tuple[Flow, ...]) -> tuple[Related, ...]:
    related: list[Related] = []
    for source in (flow.source for flow in masks):
        if source.account and source.account.origin:
            related.append(Related(**source.account.origin.span(), role="wrote-the-mask"))
        else:
            is_visible = source.site.direct and not source.site.library
            text = "" if is_visible else f"{op_phrase(source.site)} wrote {source.value}"
            related += related_at(source.site, "wrote-the-mask", text)
    return tuple({(place.file, place.line): place for place in related}.values())


def _computed(finding: Finding, source: Source, evidence: Evidence) -> Finding:
    assert finding.elements is not None
    site = source.site
    scene = Scene(source, evidence, evidence.call, finding.elements.index)
    in_formula = site.node is not None and site.code is None and site.library is None
    ruling = derivatives.judge_derivative(scene) if in_formula else judge(scene)
    visible = derivatives.forward_scene(scene) if in_formula else scene
    is_about_one_element = ruling.cause != "empty-reduction" and "softmax" not in scene.kernel
    elements = replace(finding.elements, operands=tuple(_operands(visible) if is_about_one_element else ()))
    behind = precursors.find(evidence, ruling.culprit, site, at_an_edge=ruling.cause != "overflow")
    if behind.unwritten is not None:
        garbage = _uninitialized(replace(finding, elements=None, samples=None, layers=()), behind.unwritten)
        return replace(garbage, related=related_at(site, "read-it", ruling.headline))
    related, notes = masks_written(source.masks) + behind.related, []
    if ruling.cause == "infinite-constant" and not any(flow.source.site.direct for flow in source.masks):
        related += _boolean_masks(evidence, site)
    if in_formula:
        operands = (*elements.operands, *derivatives.operands_shown(scene, visible))
        result = elements.result if evidence.leaving is None else number(evidence.leaving.item())
        elements = replace(elements, operands=operands, result=f"gradient {result}")
        if (selection := derivatives.zeroed_by(scene)) is not None:
            text = f"{op_phrase(selection)} masks it out afterwards, which does not help: 0 * inf is NaN"
            related += related_at(selection, "hid-it", text)
    if source.subject:
        notes.append(f"The optimizer was updating {source.subject}.")
    if in_formula and evidence.forward is None and site.home.clock and site.home.op.func:
        notes.append(
            "The forward operands had left the evidence budget; a larger one would show what made them."
        )
    avoids = None
    if ruling.cause in ("domain", "divide-by-zero", "singular-gradient", "overflow"):
        avoids = scene.float64_avoids
        if avoids and not (behind.lost_precision or ruling.cause in ("overflow", "singular-gradient")):
            avoids = None  # other rounding may have moved the operand off the exact point by chance
    return replace(
        finding,
        cause=ruling.cause,
        headline=ruling.headline,
        explanation=ruling.explanation,
        elements=elements,
        related=related,
        float64_avoids=avoids,
        fix=Fix(ruling.advice),
        notes=tuple(notes),
    )


def _boolean_masks(evidence: Evidence, origin: Site) -> tuple[Related, ...]:
    """Where torch wrote the infinities itself, the user's part is the boolean mask that it was given."""
    lines: dict[tuple[str, int], Related] = {}
    for call in evidence.ancestors:
        if any(output.dtype == torch.bool for output in call.outputs()):
            lines |= {(place.file, place.line): place for place in related_at(call.site, "wrote-the-mask")}
    if here := place_of(origin):
        lines.pop((here.file, here.line), None)
    return tuple(lines.values())[-MOST_MASK_LINES:]


def _operands(scene: Scene | None) -> list[Operand]:
    if scene is None or scene.call.only_moves or scene.call.site.home is not scene.call.site:
        return []
    named = [(scene.names[o.argument], o.value) for o in scene.operands if o.value is not None]
    if scene.kernel in PRODUCTS:
        return [Operand("largest term", " * ".join(number(value) for _, value in named))] if named else []
    among = "" if scene.call.op.pointwise else "an element of "
    shown = (Operand(among + name, number(value)) for name, value in named if not is_literal(name))
    return list(dict.fromkeys(shown))


def _defined(finding: Finding, source: Source) -> Finding:
    """Torch wrote the NaN itself, as its way of saying that there is no answer."""
    op = op_name(source.site)
    if source.site.node is not None:
        headline, explanation = (
            f"{op} has no derivative here",
            "Torch defines its gradient as NaN at this point.",
        )
        return replace(finding, cause="singular-gradient", headline=headline, explanation=explanation)
    if op == "logdet":
        return replace(
            finding,
            cause="domain",
            headline="logdet was given a matrix with a negative determinant",
            explanation="A negative number has no real logarithm.",
            fix=Fix("If log |det| is meant, as in a flow, use torch.linalg.slogdet(...).logabsdet."),
        )
    explanation = f"Torch defines {op} as NaN for these operands."
    return replace(finding, cause="infeasible", headline=f"{op} has no answer here", explanation=explanation)


def _uninitialized(finding: Finding, allocation: Site) -> Finding:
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


def _given(finding: Finding, source: Source) -> Finding:
    if source.kind is Kind.MASK:
        return replace(
            finding, cause="infinite-constant", headline=f"a deliberate {source.value} was written"
        )
    if source.kind is Kind.MISSING:
        headline = "a NaN that was written on purpose was used as a number"
        explanation = "This line marks values as missing. They were not all masked out before the arithmetic."
        advice = "Select the valid entries before computing with them."
    elif finding.elements is None:
        headline = f"{op_phrase(source.site)} was given {source.value} as a Python number"
        explanation = "No torch op made it: it was computed in Python or NumPy before this line."
        advice = "Check how the numbers that this line uses are computed."
        if source.phase == "optimizer":
            headline = f"a setting of the optimizer is {source.value}"
            advice = "Check the learning rate and its schedule, then the optimizer's other settings."
    else:
        headline = f"{source.value} came in from outside torch" + (
            f", in {source.subject}" if source.subject else ""
        )
        explanation = "No torch op made it: it was already in the data that this line brings in."
        advice = "Find it with np.isfinite where the data is made, and drop or impute it there."
    return replace(finding, cause="bad-input", headline=headline, explanation=explanation, fix=Fix(advice))


def _unknown(finding: Finding, source: Source) -> Finding:
    if source.kind is Kind.RECEIVED:
        headline = f"{source.value} arrived from another rank"
        explanation = f"The collective {source.site.op.name} delivered it; no op on this rank made it."
        related = related_at(source.site, "entered")
    else:
        headline = f"{source.subject or 'a tensor'} already held {source.value}"
        explanation = (
            "No traced op put it there, so whynan blames no line. It was there before tracing began, "
            "or was written behind torch's back: through NumPy, by assigning to .data, or by a custom kernel."
        )
        related = related_at(source.site, "read-it", "the first op to read it") if source.site.op.func else ()
    return replace(finding, origin=None, headline=headline, explanation=explanation, related=related)


def _has_rows(source: Source) -> bool:
    """Whether the first dimension can be the batch's. A weight's may merely have the same size."""
    if source.phase in ("data", "optimizer"):
        return False
    return source.site.node is None or source.site.home.op.pointwise


def _elements(evidence: Evidence) -> Elements:
    bad = evidence.bad
    return Elements(
        count=int(bad.count_nonzero()),
        shape=tuple(bad.shape),
        dtype=dtype_name(evidence.result.dtype),
        index=first_index(bad),
        result=number(evidence.result.item()),
        grid=_grid(bad),
    )


def _grid(bad: Tensor) -> tuple[str, ...]:
    table = bad.reshape(len(bad) if bad.dim() > 1 else 1, -1)
    bands = (band.any(0) for band in table.tensor_split(min(GRID_ROWS, len(table))))
    cells = min(GRID_COLUMNS, table.shape[1])
    return tuple("".join(".#"[bool(cell.any())] for cell in band.tensor_split(cells)) for band in bands)


def _layers(site: Site) -> tuple[Layer, ...]:
    """The modules on the way to the origin, with their siblings."""
    modules, path = running_modules(site), module_path(site)
    if not modules or path is None:
        return ()
    every = {
        plain_path(name): type(module).__name__ for name, module in unwrapped(modules[0]).named_modules()
    }
    on_the_way = {name for name in every if not name or f"{path}.".startswith(f"{name}.")}
    near = [name for name in every if name.rpartition(".")[0] in on_the_way]
    shown = on_the_way | set(near[:MOST_LAYERS])
    return tuple(Layer(name, kind) for name, kind in every.items() if name in shown)
