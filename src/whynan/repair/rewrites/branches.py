"""A branch whose bad values are discarded gets a safe input, so that its gradient is 0 and not 0 * inf."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from whynan.ops.syntax import literal
from whynan.repair import templates
from whynan.repair.context import AstRef, Candidate, RewriteContext
from whynan.repair.rewrites.boundaries import guarded
from whynan.repair.safe_forms import DOMAINS, CriticalOperand, SafeForm, critical_operand, safe_forms
from whynan.repair.source import SourceFile
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister, expanded, resolve

ADVICE = "Give the discarded branch a safe input: masking its output does not mask its gradient."
GROWING = ("exp", "expm1", "cosh", "sinh")
COMPARISONS: dict[type[ast.AST], Callable[[Tensor, float], Tensor]] = {
    ast.Gt: torch.gt,
    ast.GtE: torch.ge,
    ast.Lt: torch.lt,
    ast.LtE: torch.le,
}
LOOKS_FOR_BAD_VALUES = re.compile(
    r"\b(is(nan|finite|(pos|neg)?inf)|nan_to_num_?|nan(sum|mean)|inf)\b|\b(\w+) != \5\b"
)


def safe_input(context: RewriteContext) -> Iterator[Candidate]:
    operand = critical_operand(context.origin, context.record.forward)
    if operand is None:
        return
    selector = next(filter(None, context.related("hid-it")), None)
    if context.finding.cause != "masked-branch":
        advice = "Give this branch a safe input: multiplying it by a mask of 0 does not remove a NaN."
        masked = _is_multiplied_by_its_mask(operand)
        candidate = (
            guarded(context, operand, _caps(operand) or safe_forms(operand), advice) if masked else None
        )
    elif _reads_the_bad_value(operand.ref, selector):
        candidate = _fill_in_advance(context, operand, selector) if selector else None
    else:
        candidate = guarded(context, operand, _caps(operand) or safe_forms(operand), ADVICE)
    if candidate:
        yield candidate


def _is_multiplied_by_its_mask(operand: CriticalOperand) -> bool:
    """As in `x ** 0.4 * (x > 0.01)`: a factor compares the operand, and is 0 wherever it is bad."""
    file, value = operand.ref.file, operand.value
    bad = ~operand.step.run()[0].isfinite()
    if not isinstance(value, Tensor) or value.shape != bad.shape:
        return False
    for outer in file.ancestors(operand.ref.node):
        use = usage(file, outer)
        if use is None or use.name not in ("mul", "add", "sub", "div", "neg"):
            return False
        for factor in use.operands if use.name == "mul" else ():
            mask = _mask_on(file, factor, ast.dump(operand.node), value)
            if mask is not None and bad.any() and not mask[bad].any():
                return True
    return False


def _mask_on(file: SourceFile, node: ast.expr, subject: str, value: Tensor) -> Tensor | None:
    """The values of a mask that compares `subject` with a number, through casts and complements."""
    node = resolve(file, node)
    use = usage(file, node)
    match node:
        case ast.Compare(left, [op], [right]) if ast.dump(left) == subject and type(op) in COMPARISONS:
            threshold = literal(resolve(file, right))
            return COMPARISONS[type(op)](value, threshold) if isinstance(threshold, int | float) else None
        case ast.UnaryOp(ast.Invert(), inner) | ast.BinOp(ast.Constant(1), ast.Sub(), inner):
            mask = _mask_on(file, inner, subject, value)
            return None if mask is None else ~mask
    is_cast = use is not None and use.name in ("float", "double", "half", "to", "type", "type_as", "detach")
    return _mask_on(file, use.subject, subject, value) if use and is_cast and use.subject else None


def _caps(operand: CriticalOperand) -> list[SafeForm]:
    """For exp and its like: bounds a little short of overflow."""
    if operand.step.name not in GROWING:
        return []
    most = math.floor(math.log(torch.finfo(operand.dtype).max))
    bounds = "max={0}" if operand.step.name.startswith("exp") else "-{0}, {0}"
    caveat = "An operand beyond {0} is taken as {0}; on this data those are all discarded."
    return [SafeForm(f"{{x}}.clamp({bounds.format(most)})", caveat.format(most), operand.value.abs() > most)]


def _reads_the_bad_value(origin: AstRef, selector: AstRef | None) -> bool:
    """Whether the mask may be found from the result, so that a finite stand-in would slip past it."""
    if selector is None:
        scope = origin.file.scope(origin.node)
        return bool(LOOKS_FOR_BAD_VALUES.search(ast.unparse(scope)))
    condition, _, _ = selection(selector)
    if condition is None:
        return bool(LOOKS_FOR_BAD_VALUES.search(selector.file.text_of(selector.node)))
    parts = list(expanded(selector.file, condition))
    return origin.node in parts or any(LOOKS_FOR_BAD_VALUES.search(ast.unparse(part)) for part in parts[:1])


def selection(selector: AstRef) -> tuple[ast.expr | None, ast.expr | None, ast.expr | None]:
    """The condition of a selection, what it selects from, and what it fills in."""
    use, node = selector.usage, selector.node
    if isinstance(node, ast.Subscript):
        parent = selector.file.parents[node]
        return (
            node.slice,
            node.value,
            parent.value if isinstance(parent, ast.Assign) and node in parent.targets else None,
        )
    if use and use.name == "masked_fill":
        return use.argument(1, "mask"), use.subject, use.argument(2, "value")
    if use and use.name == "nan_to_num":
        return None, use.subject, use.argument(1, "nan") or ast.Constant(0)
    if use and use.name == "where" and len(use.operands) == 3:
        first, second, other = use.operands
        assert isinstance(node, ast.Call)
        condition, kept = (first, second) if first in node.args else (second, first)
        return (condition, other, kept) if _constant(selector, kept) is not None else (condition, kept, other)
    return None, None, None


def _constant(selector: AstRef, node: ast.expr | None) -> float | None:
    use = node and AstRef(selector.file, node).usage
    if use and use.name in ("zeros_like", "ones_like"):
        return int(use.name == "ones_like")
    value = literal(use.subject if use and use.name == "tensor" else node)
    return value if isinstance(value, int | float) else None


def _fill_in_advance(context: RewriteContext, operand: CriticalOperand, selector: AstRef) -> Candidate | None:
    """Compute on a safe operand, then put in the value that the mask would have."""
    file, node = operand.ref.file, operand.ref.node
    _, subject, filler = selection(selector)
    fill, condition = _constant(selector, filler), _safe_condition(operand)
    if subject is None or resolve(selector.file, subject) is not node or fill is None or condition is None:
        return None
    assert isinstance(node, ast.expr)
    inner, outer = f"{{x}}.where({condition}, {{safe}})", f"{{y}}.where({condition}, {fill})"
    inner = inner.replace("{safe}", "0" if DOMAINS.get(operand.step.name) == (-1, 1) else "1")

    def before(x: Any) -> Tensor:
        return operand.step.run(**{operand.argument: x})[0]

    def after(x: Any) -> Any:
        return templates.evaluate(outer, x=x, y=before(templates.evaluate(inner, x=x)))

    hoister = Hoister(file)
    result = context.trial.compare(before, after, [operand.value])
    if result is None or (x := hoister.text(operand.node, "operand")) is None:
        return None
    safe = file.replace(operand.node, str(templates.fill(inner, file, node, {"x": x})))
    y = file.text_with(node, [safe])
    text = templates.fill(outer, file, node, {"x": x, "y": y})
    caveat = f"The elements that were masked are now {fill} from the start."
    return (
        Candidate(ADVICE, hoister.completed([file.replace_expression(node, text)]), result.text, caveat)
        if text
        else None
    )


def _safe_condition(operand: CriticalOperand) -> str | None:
    name, value = operand.step.name, operand.value
    if not isinstance(value, Tensor) or value.is_complex():
        return None
    if name in ("div", "reciprocal"):
        return "{x} != 0"
    if DOMAINS.get(name) == (
        0,
        math.inf,
    ):  # with no negative operand on record, a later one should still show
        return "{x} > 0" if (value < 0).any() else "{x} != 0"
    return "{x}.abs() < 1" if DOMAINS.get(name) == (-1, 1) else None
