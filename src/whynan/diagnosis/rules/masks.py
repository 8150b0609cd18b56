"""Deliberate infinities that turned into NaN."""

from __future__ import annotations

import math

from torch import Tensor

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.wording import number
from whynan.ops.spec import Family
from whynan.values import first_index

_ROW_ADVICE = "Find why the masks together rule out a whole row, and leave each row at least one entry."


def attention_row(failing: FailingOp) -> Diagnosis | None:
    """A fused attention kernel with a query that may attend to no key."""
    is_attention = failing.spec.family is Family.ATTENTION
    mask = failing.tensor("mask", "attn_mask", "attn_bias") if is_attention else None
    if mask is None:
        return None
    rows = (mask == -math.inf if mask.is_floating_point() else mask).all(-1)
    if not rows.any():
        return None
    headline = f"{failing.op} has a query whose keys are all masked"
    fused = " This fused kernel has no guard for that."
    return Diagnosis("infinite-constant", headline, _masked_rows(rows, "the mask") + fused, _ROW_ADVICE)


def softmax_row(failing: FailingOp) -> Diagnosis | None:
    """A softmax of a row that is all -inf."""
    if not failing.origin.masks or failing.spec.family is not Family.SOFTMAX:
        return None
    scores = failing.tensor("self")
    if scores is None or not (rows := (scores == -math.inf).all(failing.call.get("dim"))).any():
        return None
    headline = f"{failing.op} was given a row that is all masked"
    return Diagnosis("infinite-constant", headline, _masked_rows(rows, "its input"), _ROW_ADVICE)


def _masked_rows(rows: Tensor, whole: str) -> str:
    count = int(rows.sum())
    which = f"Row {list(first_index(rows))} of {whole}" if rows.dim() else whole.capitalize()
    others = f" (one of {count:,} such rows)" if count > 1 else ""
    return f"{which} is masked throughout{others}, so softmax divides exp(-inf) = 0 by a sum of 0."


def arithmetic(failing: FailingOp) -> Diagnosis | None:
    """Any other op that made NaN of a deliberate infinity."""
    if not failing.origin.masks:
        return None
    spec, values = failing.spec, [operand.value for operand in failing.operands]
    match values if failing.call.op.pointwise else None:
        case [float() | int() as left, float() | int() as right] if spec.symbol:
            shown = f"({number(right)})" if right < 0 else number(right)
            problem = f"{number(left)} {spec.symbol} {shown} has no value"
        case [float(only)]:
            problem = f"{spec.label}({number(only)}) has no value"
        case _:
            problem = "this op has no value for it, just as inf - inf and 0 * inf have none"
    explanation = f"The infinity was put there on purpose, but {problem}."
    advice = "Leave the infinite entries out, or fill them with 0, before this op."
    return Diagnosis(
        "infinite-constant", f"{failing.op} turned a deliberate infinity into NaN", explanation, advice
    )
