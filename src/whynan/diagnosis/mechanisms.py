"""How one op on finite values sets up a later failure: underflow, saturation, cancellation and the like."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from whynan.diagnosis.points import Point
from whynan.diagnosis.spelling import spelled_call
from whynan.diagnosis.wording import Number, dtype_name, is_literal, is_role, number, op_phrase, operand_names
from whynan.graph.calls import Call
from whynan.ops.traits import CASTS, SELECTS
from whynan.values import CHECKED

_NEVER_ZERO = ("exp", "exp2", "sigmoid", "softplus", "_softmax", "_safe_softmax", "erfc", "special_ndtr")
_MULTIPLIES = (
    "mul",
    "div",
    "pow",
    "prod",
    "cumprod",
    "_to_copy",
    "copy",
    "reciprocal",
    "mm",
    "bmm",
    "mv",
    "addcmul",
)
_SATURATES = ("sigmoid", "tanh", "erf", "_softmax", "_safe_softmax", "special_ndtr", "cos", "exp")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "relu", "maximum", "minimum", "threshold")
_ADDS = ("add", "sub", "rsub")
_INTEGER_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")}
_CANCELLED = 1e-3


@dataclass(frozen=True)
class Step:
    """One element of a recorded call's result, and the operand elements that made it."""

    call: Call
    dtype: torch.dtype
    value: Number
    operands: list[Point]

    @property
    def kernel(self) -> str:
        return self.call.op.name

    @property
    def known(self) -> list[Number]:
        return [operand.value for operand in self.operands if operand.value is not None]

    @property
    def op(self) -> str:
        is_assigned = self.kernel == "lift_fresh" and not spelled_call(self.call.site).name
        return "an assignment" if is_assigned else op_phrase(self.call.site)

    @property
    def changes_nothing(self) -> bool:
        """Whether the value came through as it was, as through a ReLU or a cast. A zero still has a story."""
        same = (abs(value - self.value) <= 1e-3 * abs(self.value) for value in self.known[:1])
        return (self.value != 0 or self.kernel in CASTS) and self.call.op.pointwise and any(same)

    def given(self) -> str:
        """The operands that have names, as a clause to end a sentence with."""
        names = operand_names(self.call)
        pairs = [(names[o.argument], o.value) for o in self.operands if o.value is not None]
        if self.kernel == "mul" and 0 in self.known:  # the other factor has no part in it
            pairs = [(name, value) for name, value in pairs if value == 0]
        shown = [f"{name} = {number(v)}" for name, v in pairs if not is_literal(name) and not is_role(name)]
        return f", with {', '.join(shown)}" if shown and self.call.op.pointwise else ""


class Mechanism(NamedTuple):
    name: str
    text: str
    is_root: bool = True
    """Whether it explains the value, so that there is no need to look further back."""
    is_precision: bool = True


def _absorbed_infinity(step: Step) -> Mechanism | None:
    if math.isinf(abs(step.value)) and step.known and all(map(cmath.isfinite, step.known)):
        text = f"{step.op} gave {number(step.value)}{step.given()}; what followed made that finite again"
        return Mechanism("absorption", text, is_precision=all(step.known))
    return None


def _lost_epsilon(step: Step) -> Mechanism | None:
    if step.kernel not in _ADDS + _CLAMPS:
        return None
    for constant in (o.value for o in step.operands if o.tensor is None and isinstance(o.value, float)):
        name = dtype_name(step.dtype)
        if step.value == 0 and constant != 0 and torch.tensor(constant, dtype=step.dtype) == 0:
            return Mechanism("lost-epsilon", f"the epsilon {constant:g} is 0 in {name}, so it guards nothing")
        if abs(step.value) == 1 and (0 < abs(constant - step.value) < 1e-2 or 0 < abs(constant) < 1e-3):
            return Mechanism(
                "lost-epsilon", f"beside 1, {name} is too coarse for {constant!r}, and gave exactly 1"
            )
    return None


def _underflow(step: Step) -> Mechanism | None:
    name = dtype_name(step.dtype)
    cannot_be_zero = step.kernel in _NEVER_ZERO or (step.kernel in _MULTIPLIES and all(step.known))
    if step.value == 0 and step.known and cannot_be_zero:
        if step.kernel in _MULTIPLIES and not all(map(cmath.isfinite, step.known)):
            return None
        if step.known[0] == -math.inf:
            return Mechanism("mask", f"{step.op} gave 0 for a masked entry", is_precision=False)
        return Mechanism("underflow", f"{step.op} underflowed to 0 in {name}{step.given()}")
    if step.kernel in _NEVER_ZERO and 0 < abs(step.value) < math.sqrt(torch.finfo(step.dtype).tiny):
        return Mechanism(
            "underflow", f"{step.op} all but underflowed {name}, to {number(step.value)}{step.given()}"
        )
    return None


def _saturation(step: Step) -> Mechanism | None:
    if step.kernel in _SATURATES and abs(step.value) == 1 and (all(step.known) or "softmax" in step.kernel):
        text = (
            f"{step.op} saturated to exactly {number(step.value)} in {dtype_name(step.dtype)}{step.given()}"
        )
        return Mechanism("saturation", text)
    return None


def _clamp(step: Step) -> Mechanism | None:
    if step.kernel in _CLAMPS and step.operands and step.operands[0].value != step.value:
        before = step.operands[0].value
        moved = "gave" if before is None else f"moved {number(before)} to"
        return Mechanism("clamp", f"{step.op} {moved} exactly {number(step.value)}", is_precision=False)
    return None


def _written(step: Step) -> Mechanism | None:
    if step.kernel in SELECTS and step.operands and step.operands[0].tensor is None:
        return Mechanism("mask", f"{step.op} put {number(step.value)} here", is_precision=False)
    return None


def _rounding(step: Step) -> Mechanism | None:
    if not step.call.op.moves and 0 < abs(step.value) - 1 < 16 * torch.finfo(step.dtype).eps:
        text = f"{dtype_name(step.dtype)} rounding in {step.op} gave {number(step.value)}, just past 1"
        return Mechanism("rounding", text)
    return None


def _rounded_onto_an_edge(step: Step) -> Mechanism | None:
    if step.kernel in CASTS and abs(step.value) == 1 and step.known and step.known[0] != step.value:
        text = f"{dtype_name(step.dtype)} rounded {number(step.known[0])} to exactly {number(step.value)}"
        return Mechanism("rounding", text)
    return None


def _wraparound(step: Step) -> Mechanism | None:
    if step.kernel in _INTEGER_ARITHMETIC and len(step.known) == 2:
        exact = _INTEGER_ARITHMETIC[step.kernel](*step.known)
        if not torch.iinfo(step.dtype).min <= exact <= torch.iinfo(step.dtype).max:
            text = f"{step.op} wrapped around in {dtype_name(step.dtype)}, from {exact} to {step.value:.0f}"
            return Mechanism("wraparound", text, is_precision=False)
    return None


def _cancellation(step: Step) -> Mechanism | None:
    if step.kernel not in _ADDS or len(step.known) != 2 or not all(step.known):
        return None
    largest = max(map(abs, step.known))
    if abs(step.value) > max(_CANCELLED, 4 * torch.finfo(step.dtype).eps) * largest:
        return None
    if step.value == 0:
        return Mechanism(
            "cancellation", f"{number(largest)} - {number(largest)} cancelled to 0", False, False
        )
    return Mechanism(
        "cancellation", f"two values near {number(largest)} cancelled, leaving {number(step.value)}"
    )


_MECHANISMS: tuple[Callable[[Step], Mechanism | None], ...] = (
    _absorbed_infinity,
    _lost_epsilon,
    _underflow,
    _saturation,
    _clamp,
    _written,
    _rounding,
    _rounded_onto_an_edge,
    _cancellation,
)


def mechanism_of(step: Step) -> Mechanism | None:
    if step.dtype not in CHECKED:
        return _wraparound(step)
    return next(filter(None, (recognize(step) for recognize in _MECHANISMS)), None)
