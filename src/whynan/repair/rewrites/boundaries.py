"""An operand on the edge of its op's domain, or a rounding error beyond it, is moved just inside."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.diagnosis.wording import MAX_NAME_LENGTH
from whynan.graph.nodes import GraphNode
from whynan.ops.spec import Family, SafeForm
from whynan.ops.syntax import literal
from whynan.repair import templates
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.safe_operands import (
    CriticalOperand,
    SafeOperand,
    clamp_arguments,
    critical_operand,
    is_within_rounding,
    safe_operands,
    try_safe_operand,
    writes_its_operand,
)
from whynan.repair.source import Change
from whynan.repair.trial import TrialResult
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister
from whynan.results.finding import Finding

CAUSES = ("domain", "divide-by-zero", "singular-gradient", "empty-reduction", "overflow")
ADVICE_BY_FORM: dict[SafeForm | None, str] = {
    SafeForm.CLAMP: "Keep {} just inside the domain.",
    SafeForm.OFFSET_DENOMINATOR: "Keep {} off zero.",
    SafeForm.OFFSET_POINT: "Keep the point off the origin.",
    SafeForm.REPLACE_TINY: "Keep {} off the origin.",
}


def stay_inside(context: RewriteContext) -> Iterator[Candidate]:
    """Yield a clamp or an epsilon for the failing op's operand, or for the roots of 0 inside it."""
    cause = context.finding.cause
    operand = critical_operand(context.origin, context.graph.forward, even_if_written=True)
    if cause not in CAUSES or operand is None or (cause == "overflow" and not context.graph.order):
        return
    if (
        not is_within_rounding(operand)
        or context.is_from_corrupt_data
        or context.has_mechanism("factorization")
    ):
        return
    # In `x / y.sqrt()`, an epsilon outside the root would leave the derivative of sqrt(0).
    for operands in filter(None, (_roots_of_zero(context, operand), [operand])):
        text = operands[0].ref.file.text_of(operands[0].node)
        role = "the denominator" if operands[0].spec.divides else f"the operand of {operands[0].spec.label}"
        name = text if len(text) <= MAX_NAME_LENGTH and "\n" not in text else role
        advice = ADVICE_BY_FORM.get(operands[0].spec.safe_form, "").format(name)
        if candidate := with_safe_operand(context, operands, safe_operands(operands[0]), advice):
            yield (
                dataclasses.replace(candidate, needs_a_run=True)
                if _loses_a_value(context, operand)
                else candidate
            )
            return


def _loses_a_value(context: RewriteContext, operand: CriticalOperand) -> bool:
    """Return whether the op has a true result that a clamp would replace by an arbitrary one.

    The logarithm of an underflow has one, and so has a quotient of two. Log space would keep it.
    """
    needs_log_space = context.has_mechanism("underflow") and (
        operand.spec.logarithmic or operand.spec.divides
    )
    is_an_epsilon_lost = context.dtype == torch.float16 and operand.spec.divides
    return (needs_log_space and not is_an_epsilon_lost) or context.has_mechanism("consequence")


def _roots_of_zero(context: RewriteContext, operand: CriticalOperand) -> list[CriticalOperand]:
    """Return the operands of the roots that are factors of `operand` and were given a 0."""

    def factors(recorded: GraphNode | None, depth: int) -> Iterator[GraphNode]:
        if recorded and recorded.name == "mul" and depth:
            for producer in recorded.producers():
                yield from factors(producer, depth - 1)
        elif recorded:
            yield recorded

    calls = filter(_is_root, factors(operand.recorded.producer(operand.value), 3))
    roots = {root.node: root for each in calls if (root := critical_operand(context.locate_call(each), each))}
    return [
        root
        for root in roots.values()
        if isinstance(root.value, Tensor) and is_within_rounding(root) and root.value.min() == 0
    ]


def _is_root(recorded: GraphNode) -> bool:
    if recorded.spec.family is Family.POWER:
        exponent = recorded.get("exponent")
        return isinstance(exponent, float) and 0 < exponent < 1
    return 0 in recorded.spec.singular_at


def with_safe_operand(
    context: RewriteContext, operands: list[CriticalOperand], choices: list[SafeOperand], advice: str
) -> Candidate | None:
    """Return the candidate for the first of `choices` that passes a trial up to the origin's result."""
    for safe in choices:
        if result := try_safe_operand(operands, safe, context.trial, context.graph.forward):
            parts = [_wrap_operand(operand, safe) for operand in operands]
            if not all(parts) or _mostly_underflowed(context.finding, result):
                return None
            # Where the loss was finite, something has already absorbed or discarded the infinite values.
            symptom = context.finding.symptom
            is_huge = result.is_huge and not (symptom and symptom.kind == "gradient")
            caveat = safe.caveat
            if is_huge:
                caveat += f" The bad elements become as large as {result.largest_replacement:.3g}."
            needs_a_run = is_huge and operands[0].numerator is not None
            return Candidate(advice, list(itertools.chain(*parts)), result, caveat, needs_a_run=needs_a_run)
    return None


def _mostly_underflowed(finding: Finding, result: TrialResult) -> bool:
    """Return whether most elements would lose their gradient, which is as bad as dropping the term."""
    failed, total = int(result.failed.sum()), result.failed.numel()
    if result.failed.dim() == 0 and finding.elements:  # the evidence may have kept one element of many
        failed, total = finding.elements.count, math.prod(finding.elements.shape)
    underflowed = any(related.mechanism == "underflow" for related in finding.related)
    return underflowed and total > 1 and failed > total / 2


def _wrap_operand(operand: CriticalOperand, safe: SafeOperand) -> list[Change]:
    """Return the changes that put the template around the operand."""
    if writes_its_operand(operand.ref):
        return _in_place(operand, safe)
    if tightened := _tightened(operand, safe):
        return tightened
    file, node, hoister = operand.ref.file, operand.node, Hoister(operand.ref.file)
    is_repeated = templates.placeholders(safe.template).count("x") > 1
    text = hoister.text(node, "operand") if is_repeated else file.text_of(node)
    if text is None or (text := templates.fill(safe.template, file, node, {"x": text})) is None:
        return []
    return hoister.completed([file.replace_expression(node, text)])


def _in_place(operand: CriticalOperand, safe: SafeOperand) -> list[Change]:
    """Return the changes that clamp the operand of an in-place op, in place too."""
    file, node, statement = operand.ref.file, operand.node, operand.ref.node
    if not safe.bounds or (isinstance(statement, ast.AugAssign) and not isinstance(node, ast.Name)):
        return []  # an index may give a copy
    template = f"{{x}}.clamp_({clamp_arguments(*safe.bounds)})"
    text = str(templates.fill(template, file, node, {"x": file.text_of(node)}))
    return [
        file.insert_before(statement, text) if isinstance(statement, ast.stmt) else file.replace(node, text)
    ]


def _tightened(operand: CriticalOperand, safe: SafeOperand) -> list[Change]:
    """Return new bounds for an operand that is a looser clamp already. A second clamp would do the same."""
    file = operand.ref.file
    use = usage(file, operand.node)
    if use is None or use.name not in ("clamp", "clamp_min") or not safe.bounds:
        return []
    changes = []
    written = (use.argument(1, "min"), use.argument(2, "max"))
    for sign, old, new in zip((1, -1), written, safe.bounds, strict=True):
        if new is None:
            continue
        bound = literal(old)
        if old is None or not isinstance(bound, int | float) or sign * (templates.evaluate(new) - bound) < 0:
            return []
        changes.append(file.replace(old, new))
    return changes
