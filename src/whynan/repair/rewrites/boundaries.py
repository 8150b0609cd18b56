"""An operand on the edge of its op's domain, or a rounding beyond it, is moved just inside."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from whynan.ops.syntax import literal
from whynan.repair import templates
from whynan.repair.context import AstRef, Candidate, RewriteContext
from whynan.repair.safe_forms import (
    DOMAINS,
    CriticalOperand,
    SafeForm,
    critical_operand,
    is_near,
    safe_forms,
    try_alone,
    writes_its_operand,
)
from whynan.repair.source import Change, SourceFile
from whynan.repair.steps import Step, run_chain
from whynan.repair.thinning import is_small
from whynan.repair.trial import Trial, TrialResult
from whynan.repair.usage import calls_named, usage
from whynan.repair.variables import Hoister, resolve

CAUSES = ("domain", "divide-by-zero", "singular-gradient", "empty-reduction", "overflow")
FORM_DEPTHS = {"div": 1, "sqrt": 2, "rsqrt": 2, "pow": 2}
"""How many of the last ops two operands must share to count as alike."""
REDUCTIONS = frozenset({"sum", "mean", "norm", "std", "var"})


def stay_inside(context: RewriteContext) -> Iterator[Candidate]:
    cause, operand = (
        context.finding.cause,
        critical_operand(context.origin, context.record.forward, even_if_written=True),
    )
    if cause not in CAUSES or operand is None or (cause == "overflow" and not context.record.order):
        return
    if operand.step.name in DOMAINS and not is_near(operand):
        return
    # Guarding only the outer op would leave the derivative of sqrt(0).
    roots = _roots_in(context, operand)
    for root in (root for root in roots if root.value.min() == 0):
        others = [other.node for other in roots if other is not root]
        if candidate := guarded(context, root, safe_forms(root), also=others):
            yield candidate
            return
    if candidate := guarded(context, operand, safe_forms(operand)):
        yield candidate


def _roots_in(context: RewriteContext, operand: CriticalOperand) -> list[CriticalOperand]:
    """The operands of the square roots that are factors of an operand."""

    def factors(step: Step | None, depth: int) -> Iterator[Step]:
        if step and step.name == "mul" and depth:
            for each in step.call.inputs():
                yield from factors(step.maker(each), depth - 1)
        elif step and (step.name == "sqrt" or (step.name == "pow" and _is_root(step))):
            yield step

    steps = factors(operand.step.maker(operand.value), 3)
    roots = {root.node: root for step in steps if (root := critical_operand(context.locate_call(step), step))}
    return [root for root in roots.values() if isinstance(root.value, Tensor) and is_near(root)]


def _is_root(step: Step) -> bool:
    exponent = step.call.get("exponent")
    return isinstance(exponent, float) and 0 < exponent < 1


def guarded(
    context: RewriteContext,
    operand: CriticalOperand,
    choices: list[SafeForm],
    advice: str = "",
    also: list[ast.expr] | None = None,
) -> Candidate | None:
    """The repair for the first guard that passes its trial. The expressions in `also` get the same guard."""
    file = operand.ref.file
    for form in choices:
        if (result := _try(context, operand, form, operand.value)) is None:
            continue
        if writes_its_operand(operand.ref):
            clamped = _clamped_in_place(operand, form)
            return _judged(context, operand, form, result, clamped, advice) if clamped else None
        alike = also or _twins(context, operand, form) or _lookalikes(context, operand, form)
        others = [node for node in alike if node in file.parents]
        hoister, changes = Hoister(file), []
        for node in (operand.node, *others):
            if (written := _write(file, node, form, hoister)) is None:
                return None
            changes += written
        candidate = _judged(context, operand, form, result, hoister.completed(changes), advice)
        if candidate and others:
            same = (
                "Another op of the same form gets" if len(others) == 1 else "Other ops of the same form get"
            )
            return dataclasses.replace(candidate, advice=f"{candidate.advice} {same} the same guard.")
        return candidate
    return None


def _write(file: SourceFile, node: ast.expr, form: SafeForm, hoister: Hoister) -> list[Change] | None:
    if tightened := _tightened(file, node, form):
        return tightened
    repeated = templates.fields(form.template).count("x") > 1
    text = hoister.text(node, "operand") if repeated else file.text_of(node)
    if text is None or (text := templates.fill(form.template, file, node, {"x": text})) is None:
        return None
    return [file.replace_expression(node, text)]


def _clamped_in_place(operand: CriticalOperand, form: SafeForm) -> list[Change]:
    file, node = operand.ref.file, operand.node
    template = form.template.replace(".clamp(", ".clamp_(")
    text = str(templates.fill(template, file, node, {"x": file.text_of(node)}))
    if not form.bounds or (isinstance(operand.ref.node, ast.AugAssign) and not isinstance(node, ast.Name)):
        return []  # an index may give a copy
    statement = operand.ref.node
    return [
        file.insert_before(statement, text) if isinstance(statement, ast.stmt) else file.replace(node, text)
    ]


def _tightened(file: SourceFile, node: ast.expr, form: SafeForm) -> list[Change]:
    """Where the operand is a clamp already, new bounds for that one, which come to the same."""
    use = usage(file, node)
    if use is None or use.name not in ("clamp", "clamp_min") or not form.bounds:
        return []
    written = [use.argument(1, "min"), use.argument(2, "max")][: len(form.bounds)]
    changes = []
    for sign, old, new in zip((1, -1), written, form.bounds, strict=False):
        bound = literal(old)
        if old is None or not isinstance(bound, int | float) or sign * (templates.evaluate(new) - bound) < 0:
            return []
        changes.append(file.replace(old, new))
    return changes


def _try(
    context: RewriteContext, operand: CriticalOperand, form: SafeForm, value: Any, must_fail: bool = True
) -> TrialResult | None:
    assert context.record.forward is not None
    chain = context.record.forward.since([operand.step])

    def before(x: Any) -> Tensor:
        return run_chain(chain, lambda step: step.run(**{operand.argument: x}))

    def after(x: Any) -> Tensor:
        return before(templates.evaluate(form.template, x=x))

    may_move = form.may_move if must_fail else torch.tensor(form.may_move is not None)
    return context.trial.compare(before, after, [value], may_move=may_move, must_fail=must_fail)


def _twins(context: RewriteContext, operand: CriticalOperand, form: SafeForm) -> list[ast.expr]:
    """For the log of a probability, the operands of other logs in the function that would fail next.

    Those are log(1 - p) for log(p), and log(1 - D(fake)) for log(D(real)).
    """
    file, use = operand.ref.file, operand.ref.usage
    if use is None or use.name != "log" or not form.bounds or not operand.value.nan_to_num().max() <= 1:
        return []
    twins, kind = [], _kind(file, operand.node)
    for call in calls_named(file, use.name, within=file.scope(operand.node)):
        ref = AstRef(file, call)
        other = ref.usage.subject if ref.usage and not ref.usage.in_place else None
        if other is None or _nested(file, call, operand.ref.node) or _kind(file, other) != kind:
            continue
        recorded = critical_operand(ref, context.step_at(call, operand.step.name))
        if recorded is None or (recorded.dtype == operand.dtype and is_near(recorded)):
            twins.append(other)
    return twins if twins and _try(context, operand, form, 1 - operand.value, must_fail=False) else []


def _lookalikes(context: RewriteContext, operand: CriticalOperand, form: SafeForm) -> list[ast.expr]:
    """The operands of the function's other roots or quotients of the same form, which other data would fail.

    Those are the negative's distance for the positive's, and one class's count for another's.
    """
    file, use = operand.ref.file, operand.ref.usage
    depth = FORM_DEPTHS.get(operand.step.name, 0)
    shape, found = _form(file, operand.node, depth), []
    if use is None or not depth or len(shape) < depth or not REDUCTIONS.intersection(shape):
        return []
    for step in context.record.nearby:
        other = critical_operand(context.locate_call(step), step) if step.name == operand.step.name else None
        if other is None or other.ref.file is not file or other.node in found or not is_small(step):
            continue
        if _nested(file, other.ref.node, operand.ref.node) or _form(file, other.node, depth) != shape:
            continue
        same_kind = isinstance(other.value, Tensor) and other.value.dtype == getattr(
            operand.value, "dtype", None
        )
        same_kind = same_kind and other.step.call.get("exponent") == operand.step.call.get("exponent")
        if same_kind and step.run()[0].isfinite().all() and try_alone(other, form, Trial(), must_fail=False):
            found.append(other.node)
    return [node for node in found if not any(node is not n and _nested(file, node, n) for n in found)]


def _form(file: SourceFile, node: ast.expr, depth: int) -> tuple[str, ...]:
    """The last ops that made a value, as ("sum", "pow")."""
    use = usage(file, resolve(file, node)) if depth else None
    return (use.name, *_form(file, use.subject, depth - 1)) if use and use.subject else ()


def _nested(file: SourceFile, one: ast.AST, other: ast.AST) -> bool:
    return one is other or one in file.ancestors(other) or other in file.ancestors(one)


def _kind(file: SourceFile, node: ast.expr) -> str:
    """What makes an operand, whatever its inputs are. 1 - p is of the same kind as p."""
    value = resolve(file, node)
    use = usage(file, value)
    if use and use.name == "sub" and literal(use.operands[0]) == 1:
        return _kind(file, use.operands[1])
    if use and use.name == "sigmoid":
        return use.name
    is_model = isinstance(value, ast.Call) and (use is None or not hasattr(torch.Tensor, use.name))
    return ast.dump(value.func if isinstance(value, ast.Call) and is_model else value)


def _judged(
    context: RewriteContext,
    operand: CriticalOperand,
    form: SafeForm,
    result: TrialResult,
    changes: list[Change],
    advice: str,
) -> Candidate | None:
    finding, caveat = context.finding, form.caveat
    is_division = operand.step.name in ("div", "reciprocal")
    # Where the loss was finite, something has already absorbed or discarded the infinite values.
    absorbed = finding.symptom is not None and finding.symptom.kind == "gradient"
    huge = not absorbed and result.is_huge
    if huge:
        caveat += f" The bad elements become as large as {result.largest_mended:.3g}."
    underflow = any(related.mechanism == "underflow" for related in finding.related)
    if underflow and result.failed.numel() > 1 and result.failed.float().mean() > 0.5:
        return None  # most elements would lose their gradient, which is as good as dropping the term
    if not advice:
        edge = "Keep the denominator off zero." if is_division else "Keep the operand just inside the domain."
        advice = edge if operand.step.name not in ("angle", "atan2") else "Keep the point off the origin."
    return Candidate(advice, changes, result.text, caveat, needs_a_run=huge and operand.step.name == "div")
