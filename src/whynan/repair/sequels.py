"""What would fail next in the same step once an edit is made: a zero often harms more ops than one."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from whynan.repair import templates
from whynan.repair.context import AstRef, RewriteContext
from whynan.repair.rehearsal import Rehearsal
from whynan.repair.safe_forms import (
    DOMAINS,
    CriticalOperand,
    SafeForm,
    critical_operand,
    is_near,
    safe_forms,
    try_alone,
)
from whynan.repair.source import Change
from whynan.repair.steps import Step
from whynan.repair.trial import Trial

MAX_SEQUELS = 4
SINGULAR = {*DOMAINS, "div", "reciprocal", "atan2"}


@dataclass(frozen=True)
class Outlook:
    is_finite: bool
    """Whether the loss and the gradients are, with the edit and with `sequels`."""
    calls: int = 0
    """How many were run again."""
    sequels: Sequence[tuple[CriticalOperand, SafeForm]] = ()
    """Other operands that need a guard for that."""

    def changes(self) -> list[Change]:
        return [change for operand, form in self.sequels for change in _around(operand, form)]


def look_ahead(
    context: RewriteContext, rehearsal: Rehearsal, origins: Sequence[AstRef], made: Sequence[Change]
) -> Outlook | None:
    """A guard stands in for the edit at each op that `made` mends. None if that cannot be done."""

    def rehearse(allowed: Callable[[ast.expr], bool]) -> tuple[bool | None, _Guarding]:
        guarding = _Guarding(context, origins, made, allowed)
        return rehearsal.is_finite(guarding), guarding

    is_finite, guarding = rehearse(lambda _: False)
    if is_finite is None or not all(origin.node in guarding.met for origin in origins) or not guarding.mended:
        return None
    if is_finite:
        return Outlook(True, len(rehearsal.calls))
    is_finite, guarding = rehearse(lambda _: True)
    if not is_finite or len(guarding.sequels) > 2 * MAX_SEQUELS:
        return None if is_finite is None else Outlook(False)
    needed = guarding.sequels
    for node in reversed(list(needed)):  # a bad value that something discards is better left alone
        is_finite, fewer = rehearse((needed.keys() - {node}).__contains__)
        needed = fewer.sequels if is_finite else needed
    return Outlook(len(needed) <= MAX_SEQUELS, len(rehearsal.calls), list(needed.values()))


class _Guarding:
    """Guards each op of a rehearsal that meets its singular point, where that is allowed."""

    def __init__(
        self,
        context: RewriteContext,
        origins: Sequence[AstRef],
        made: Sequence[Change],
        allowed: Callable[[ast.expr], bool],
    ) -> None:
        self.met: set[ast.AST] = set()
        self.mended: dict[ast.expr, tuple[CriticalOperand, SafeForm]] = {}
        self.sequels: dict[ast.expr, tuple[CriticalOperand, SafeForm]] = {}
        self._context, self._made, self._allowed = context, made, allowed
        self._origins = [origin.node for origin in origins]

    def __call__(self, step: Step, is_tested: bool) -> dict[str, Any]:
        operand = critical_operand(self._context.locate_call(step), step) if step.name in SINGULAR else None
        if operand is None:
            return {}
        node, is_mended = operand.node, self._is_mended(operand)
        chosen = self.mended if is_mended else self.sequels
        # A finite stand-in would slip past the program's own test.
        may_guard = is_mended or (self._allowed(node) and not is_tested)
        if node not in chosen and may_guard and (form := _guard_for(operand, is_mended)):
            chosen[node] = (operand, form)
        if node in chosen or step.run()[0].isfinite().all():
            self.met.add(operand.ref.node)
        if node not in chosen:
            return {}
        return {operand.argument: templates.evaluate(chosen[node][1].template, x=operand.value)}

    def _is_mended(self, operand: CriticalOperand) -> bool:
        file = operand.ref.file
        start, end = file.span(operand.node)
        rewritten = any(each.file is file and each.start <= start and end <= each.end for each in self._made)
        return rewritten or operand.ref.node in self._origins


def _guard_for(operand: CriticalOperand, is_mended: bool) -> SafeForm | None:
    """The first guard that passes a trial of this op alone, if the op fails without one."""
    step, value = operand.step, operand.value
    if not is_mended and step.name in DOMAINS and not is_near(operand):
        return None
    trial = Trial(order=int(isinstance(value, Tensor) and value.requires_grad))
    for form in safe_forms(operand):
        result = try_alone(operand, form, trial)
        if result and (is_mended or templates.fields(form.template) == ["x"]):
            return form if is_mended or not (step.name == "div" and result.is_huge) else None
    return None


def _around(operand: CriticalOperand, form: SafeForm) -> list[Change]:
    """The guard as text before and after the operand, which leaves room for changes inside it."""
    file, node = operand.ref.file, operand.node
    text, (start, end) = file.text_of(node), file.span(node)
    whole = file.replace_expression(node, str(templates.fill(form.template, file, node, {"x": text})))
    opening = whole.text.index(text, len("max(") * form.template.startswith("max("))
    return [
        Change(file, whole.start, start, whole.text[:opening]),
        Change(file, end, whole.end, whole.text[opening + len(text) :]),
    ]
