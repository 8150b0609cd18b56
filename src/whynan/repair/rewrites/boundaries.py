"""An operand on the edge of its op's domain, or a rounding beyond it, is moved just inside."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from whynan.repair import templates
from whynan.repair.scene import Repair, Scene, Spot
from whynan.repair.source import Change
from whynan.repair.steps import Step, run_chain
from whynan.repair.templates import number
from whynan.repair.trial import Result, is_float, largest
from whynan.repair.usage import calls_named, literal, usage
from whynan.repair.variables import Borrower, resolve

ROUNDINGS = 64
"""How many units of rounding beyond the edge an operand may lie and still count as on it."""
SUMS = (
    "add",
    "sub",
    "rsub",
    "sum",
    "mean",
    "addmm",
    "baddbmm",
    "mm",
    "bmm",
    "mv",
    "dot",
    "addcmul",
    "_linalg_eigh",
)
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


@dataclass(frozen=True)
class Operand:
    """An operand of a recorded call, and where the user wrote it."""

    spot: Spot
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
class Guard:
    """A template for an operand, `{x}`, that keeps it away from where its op fails."""

    template: str
    caveat: str
    may_move: Tensor | None = None


def critical_operand(spot: Spot | None, step: Step | None) -> Operand | None:
    """The operand that can make the op at a spot fail: the denominator, the base or the only one."""
    use = spot and spot.usage
    if spot is None or use is None or step is None or (use.in_place and use.name != "div"):
        return None
    if use.name == "div" and step.name in ("div", "reciprocal"):  # 1 / x arrives as a reciprocal
        node, argument = use.argument(1, "other"), "other" if step.name == "div" else "self"
    elif use.name == step.name == "atan2":
        node, argument = use.argument(1, "other"), "other"
    elif use.name == step.name:
        node, argument = use.subject, "self"
    else:
        return None
    return None if node is None else Operand(spot, node, step, argument)


def stay_inside(scene: Scene) -> Iterator[Repair]:
    if scene.finding.cause not in (
        "domain",
        "divide-by-zero",
        "singular-gradient",
        "empty-reduction",
        "overflow",
    ):
        return
    operand = critical_operand(scene.origin, scene.record.forward)
    if operand is None or (scene.finding.cause == "overflow" and not scene.record.order):
        return
    operand = _root_of_zero(scene, operand) or operand
    if operand.step.name in DOMAINS and not _is_near(operand):
        return
    if repair := guarded(scene, operand, guards(operand)):
        yield repair


def guards(operand: Operand) -> list[Guard]:
    """The guards that suit an operand, in the order to try them."""
    name, value = operand.step.name, operand.value
    if name in ("div", "reciprocal"):
        return _denominator_guards(operand)
    if not is_float(value):
        counts = isinstance(value, Tensor) and DOMAINS.get(name) == (0, math.inf)
        return [Guard("{x}.clamp(min=1)", "A count of 0 is taken as 1.")] if counts else []
    least = number(BESIDE_ZERO.get(value.dtype, (1e-8,))[0])
    if name == "angle":
        caveat = f"The phase is taken as 0 where the magnitude is below {least}."
        return [Guard(f"{{x}}.where({{x}}.abs() > {least}, {least})", caveat, value.abs() <= float(least))]
    if name == "atan2":
        tiny = torch.hypot(value, operand.step.call.get("self")) < 1e4 * float(least)
        return [
            Guard(f"{{x}} + {least}", f"The point moves by {least}, so the angle at the origin is 0.", tiny)
        ]
    return _clamps(value, *DOMAINS[name]) if name in DOMAINS and not value.is_complex() else []


def _clamps(value: Tensor, low: float, high: float) -> list[Guard]:
    beside_zero = (low, high) == (0, math.inf)
    margins = (
        BESIDE_ZERO.get(value.dtype, (1e-12, 1e-30)) if beside_zero else BESIDE_ONE.get(value.dtype, (1e-6,))
    )
    strict, lenient = [], []
    for margin in margins:
        bottom = f"{low:g} + {number(margin)}".removeprefix("0 + ")
        bounds = f"min={bottom}" if high == math.inf else f"{bottom}, {high:g} - {number(margin)}"
        caveat = (
            f"An operand within {number(margin)} of the boundary is moved there and passes back no gradient."
        )
        near = (value < low + margin) | (value > high - margin)
        strict.append(Guard(f"{{x}}.clamp({bounds})", caveat))
        lenient.append(Guard(f"{{x}}.clamp({bounds})", caveat, near))
    return strict + lenient[-1:]


def _denominator_guards(operand: Operand) -> list[Guard]:
    value = operand.value
    if isinstance(value, Tensor) and not is_float(value):
        template = "{x}.clamp(min=1)" if value.min() >= 0 else "{x}.masked_fill({x} == 0, 1)"
        return [Guard(template, "A count of 0 is taken as 1.")]
    if isinstance(value, int):
        return [Guard("max({x}, 1)", "A count of 0 is taken as 1.")]
    # A sum suits a denominator of either sign, where a clamp would not.
    margins = map(number, ADDED.get(operand.dtype, (1e-8, 1e-12)))
    return [Guard(f"{{x}} + {margin}", f"Every denominator grows by {margin}.") for margin in margins]


def _root_of_zero(scene: Scene, operand: Operand) -> Operand | None:
    """Where the operand is a square root, its own: guarding only the outer op would leave sqrt'(0)."""
    maker = operand.step.maker(operand.value)
    if maker is None or not (maker.name == "sqrt" or (maker.name == "pow" and _is_root(maker))):
        return None
    return critical_operand(scene.spot_of(maker), maker)


def _is_root(step: Step) -> bool:
    exponent = step.call.get("exponent")
    return isinstance(exponent, float) and 0 < exponent < 1


def _is_near(operand: Operand) -> bool:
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


def guarded(scene: Scene, operand: Operand, choices: list[Guard], advice: str = "") -> Repair | None:
    """The repair for the first guard that passes its trial."""
    for guard in choices:
        result = _try(scene, operand, guard, operand.value)
        if result is None:
            continue
        file, borrower = operand.spot.file, Borrower(operand.spot.file)
        changes = []
        for node in (operand.node, *_twins(scene, operand, guard)):
            repeated = templates.fields(guard.template).count("x") > 1
            text = borrower.text(node, "operand") if repeated else file.text_of(node)
            if text is None or (text := templates.fill(guard.template, file, node, {"x": text})) is None:
                return None
            changes.append(file.replace_expression(node, text))
        return _judged(scene, operand, guard, result, borrower.completed(changes), advice)
    return None


def _try(scene: Scene, operand: Operand, guard: Guard, value: Any, must_fail: bool = True) -> Result | None:
    assert scene.record.forward is not None
    chain = scene.record.forward.since([operand.step])

    def before(x: Any) -> Tensor:
        return run_chain(chain, lambda step: step.run(**{operand.argument: x}), lambda other: other)

    def after(x: Any) -> Tensor:
        return before(templates.evaluate(guard.template, x=x))

    may_move = guard.may_move if must_fail else torch.tensor(guard.may_move is not None)
    return scene.trial.compare(before, after, [value], may_move=may_move, must_fail=must_fail)


def _twins(scene: Scene, operand: Operand, guard: Guard) -> list[ast.expr]:
    """For log(p), the operand of a log(1 - p) in the same function, and the reverse: it would fail next."""
    file = operand.spot.file
    if operand.step.name != "log":
        return []

    def complement(node: ast.expr) -> str | None:
        use = usage(file, resolve(file, node))
        return (
            ast.dump(use.operands[1]) if use and use.name == "sub" and literal(use.operands[0]) == 1 else None
        )

    others = [usage(file, call) for call in calls_named(file, "log", within=file.scope(operand.node))]
    twins = [
        other
        for other in (use.subject for use in others if use and not use.in_place)
        if other
        and (complement(other) == ast.dump(operand.node) or complement(operand.node) == ast.dump(other))
    ]
    return twins if twins and _try(scene, operand, guard, 1 - operand.value, must_fail=False) else []


def _judged(
    scene: Scene, operand: Operand, guard: Guard, result: Result, changes: list[Change], advice: str
) -> Repair | None:
    finding, caveat = scene.finding, guard.caveat
    is_division = operand.step.name in ("div", "reciprocal")
    # Where the loss was finite, something has already absorbed or discarded the infinite values.
    absorbed = finding.symptom is not None and finding.symptom.kind == "gradient"
    huge = not absorbed and result.largest_mended > 1e3 * max(largest(result.value[~result.failed]), 1)
    if huge:
        caveat += f" The bad elements become as large as {result.largest_mended:.3g}."
    underflow = any(related.mechanism == "underflow" for related in finding.related)
    if underflow and result.failed.numel() > 1 and result.failed.float().mean() > 0.5:
        return None  # most elements would lose their gradient, which is as good as dropping the term
    if not advice:
        edge = "Keep the denominator off zero." if is_division else "Keep the operand just inside the domain."
        advice = edge if operand.step.name not in ("angle", "atan2") else "Keep the point off the origin."
    return Repair(advice, changes, result.text, caveat, needs_a_run=huge and operand.step.name == "div")
