"""The operand that takes an op to the edge of its domain, and expressions that keep it away from there."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from whynan.repair.context import AstRef
from whynan.repair.steps import Step
from whynan.repair.templates import evaluate, number
from whynan.repair.trial import Trial, TrialResult, is_float, largest

ROUNDINGS = 64
"""How many units of rounding beyond the edge an operand may lie and still count as on it."""
SUMS = {"add", "sub", "rsub", "sum", "mean", "mm", "bmm", "mv", "dot", "_linalg_eigh"}
SUMS |= {"addmm", "baddbmm", "addcmul"}
"""Only a sum can turn rounding into a wrong sign."""
TERMS = ("self", "other", "A", "mat1", "mat2")

DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "pow"), (0.0, math.inf)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1.0, 1.0)),
    "log1p": (-1.0, math.inf),
    "acosh": (1.0, math.inf),
    "logit": (0.0, 1.0),
}
# The margins to try, widest first. Beside 1 they must survive rounding, and beside 0 underflow.
BESIDE_ZERO = {torch.float16: (1e-4,)}
BESIDE_ONE = {torch.float16: (1e-3,), torch.bfloat16: (1e-2,), torch.float64: (1e-12,)}
ADDED = {torch.float16: (1e-4, 1e-6)}


@final
@dataclass(frozen=True)
class CriticalOperand:
    """An operand of a recorded call, and where the user wrote it."""

    ref: AstRef
    node: ast.expr
    step: Step
    argument: str

    @property
    def value(self) -> Any:
        return self.step.call.get(self.argument)

    @property
    def dtype(self) -> torch.dtype:
        floats = [each.dtype for each in (self.value, *self.step.call.inputs()) if is_float(each)]
        return floats[0] if floats else torch.float32


@dataclass(frozen=True)
class SafeForm:
    """A template for an operand, `{x}`, that keeps it away from where its op fails."""

    template: str
    caveat: str
    may_move: Tensor | None = None
    bounds: tuple[str, ...] = ()
    """For a clamp, its lower bound and any upper one."""


def critical_operand(
    ref: AstRef | None, step: Step | None, *, even_if_written: bool = False
) -> CriticalOperand | None:
    """The operand that can make the op at a spot fail: the denominator, the base or the only one."""
    use = ref and ref.usage
    if ref is None or use is None or step is None or (writes_its_operand(ref) and not even_if_written):
        return None
    if use.name == "div" and step.name in ("div", "reciprocal"):  # 1 / x arrives as a reciprocal
        node, argument = use.argument(1, "other"), "other" if step.name == "div" else "self"
    elif use.name == step.name == "atan2":
        node, argument = use.argument(1, "other"), "other"
    elif use.name == step.name:
        node, argument = use.subject, "self"
    else:
        return None
    return None if node is None else CriticalOperand(ref, node, step, argument)


def writes_its_operand(ref: AstRef) -> bool:
    """As `x.sqrt_()` and `x **= 0.5` do. A guarded copy of `x` would lose the result."""
    use = ref.usage
    return use is not None and use.in_place and use.name != "div" and ref.is_statement


def safe_forms(operand: CriticalOperand) -> list[SafeForm]:
    """The guards that suit an operand, in the order to try them."""
    name, value = operand.step.name, operand.value
    if name in ("div", "reciprocal"):
        return _safe_denominators(operand)
    if not is_float(value):
        counts = isinstance(value, Tensor) and DOMAINS.get(name) == (0, math.inf)
        return [SafeForm("{x}.clamp(min=1)", "A count of 0 is taken as 1.")] if counts else []
    least = number(BESIDE_ZERO.get(value.dtype, (1e-8,))[0])
    if name == "angle":
        caveat = f"The phase is taken as 0 where the magnitude is below {least}."
        return [SafeForm(f"{{x}}.where({{x}}.abs() > {least}, {least})", caveat, value.abs() <= float(least))]
    if name == "atan2":
        tiny = torch.hypot(value, operand.step.call.get("self")) < 1e4 * float(least)
        return [
            SafeForm(
                f"{{x}} + {least}", f"The point moves by {least}, so the angle at the origin is 0.", tiny
            )
        ]
    return _clamps(value, *DOMAINS[name]) if name in DOMAINS and not value.is_complex() else []


def _clamps(value: Tensor, low: float, high: float) -> list[SafeForm]:
    beside_zero = (low, high) == (0, math.inf)
    margins = (
        BESIDE_ZERO.get(value.dtype, (1e-12, 1e-30)) if beside_zero else BESIDE_ONE.get(value.dtype, (1e-6,))
    )
    strict, lenient = [], []
    for margin in margins:
        bottom = f"{low:g} + {number(margin)}".removeprefix("0 + ")
        bounds = (bottom,) if high == math.inf else (bottom, f"{high:g} - {number(margin)}")
        template = f"{{x}}.clamp({'min=' * (len(bounds) == 1)}{', '.join(bounds)})"
        caveat = f"Within {number(margin)} of the boundary, the operand now passes back no gradient."
        near = (value < low + margin) | (value > high - margin)
        strict.append(SafeForm(template, caveat, None, bounds))
        lenient.append(SafeForm(template, caveat, near, bounds))
    return strict + lenient[-1:]


def _safe_denominators(operand: CriticalOperand) -> list[SafeForm]:
    value = operand.value
    if isinstance(value, Tensor) and not is_float(value):
        template = "{x}.clamp(min=1)" if value.min() >= 0 else "{x}.masked_fill({x} == 0, 1)"
        return [SafeForm(template, "A count of 0 is taken as 1.")]
    if isinstance(value, int):
        return [SafeForm("max({x}, 1)", "A count of 0 is taken as 1.")]
    # A sum suits a denominator of either sign, where a clamp would not.
    margins = map(number, ADDED.get(operand.dtype, (1e-8, 1e-12)))
    sums = [SafeForm(f"{{x}} + {margin}", f"Every denominator grows by {margin}.") for margin in margins]
    top = operand.step.call.get("self")
    if operand.step.name == "div" and is_float(value) and not ((value == 0) & (top != 0)).any():
        return [*sums, SafeForm("{x}.masked_fill({x} == 0, 1)", "0 / 0 is taken as 0.")]
    return sums


def try_alone(
    operand: CriticalOperand, form: SafeForm, trial: Trial, *, must_fail: bool = True
) -> TrialResult | None:
    """Try a guard on the operand's own op, whatever came of its result."""

    def before(x: Any) -> Tensor:
        return operand.step.run(**{operand.argument: x})[0]

    def after(x: Any) -> Tensor:
        return before(evaluate(form.template, x=x))

    value = operand.value.detach() if isinstance(operand.value, Tensor) else operand.value
    return trial.compare(
        before, after, [value], may_move=form.may_move if must_fail else None, must_fail=must_fail
    )


def is_near(operand: CriticalOperand) -> bool:
    """Whether every element outside the domain could have got there by rounding."""
    value = operand.value
    if not isinstance(value, Tensor) or not value.numel() or value.is_complex():
        return False
    low, high = DOMAINS[operand.step.name]
    beyond = max(low - float(value.min()), float(value.max()) - high)
    if beyond <= 0 or not is_float(value):
        return beyond <= 0
    scale = 1.0 if (low, high) != (0, math.inf) else _size_of_terms(operand.step.maker(value))
    roundings = ROUNDINGS if value.element_size() > 2 else 4
    return beyond <= roundings * torch.finfo(value.dtype).eps * scale


def _size_of_terms(maker: Step | None, depth: int = 4) -> float:
    """The largest term of the sum that made a value, looking past rescaling. 0 if no sum did."""
    if maker is None or not depth:
        return 0.0
    sizes = []
    if maker.name in SUMS:
        terms = [value for name, value in maker.call.operands() if name in TERMS]
        sizes = [largest(term) if isinstance(term, Tensor) else abs(term) for term in terms]
    elif maker.name not in ("mul", "div", "neg", "clone", "_to_copy"):
        return 0.0
    return max(sizes + [_size_of_terms(maker.maker(each), depth - 1) for each in maker.call.inputs()])
