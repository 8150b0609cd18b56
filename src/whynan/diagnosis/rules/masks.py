"""Deliberate infinities that turned into NaN."""

from __future__ import annotations

import math

from torch import Tensor

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.wording import number
from whynan.values import first_index

_ROW_ADVICE = (
    "Leave each row one unmasked entry, or mask with a large finite number such as finfo(dtype).min."
)
_ATTENTION = ("_scaled_dot_product", "_transformer_encoder_layer", "_native_multi_head", "_masked_softmax")


def attention_row(failing: FailingOp) -> Diagnosis | None:
    mask = failing.tensor("mask", "attn_mask", "attn_bias") if failing.kernel.startswith(_ATTENTION) else None
    if mask is None:
        return None
    rows = (mask == -math.inf if mask.is_floating_point() else mask).all(-1)
    if not rows.any():
        return None
    headline = f"{failing.op} has a query whose keys are all masked"
    fused = " This fused kernel has no guard for that."
    return Diagnosis("infinite-constant", headline, _dead_rows(rows, "the mask") + fused, _ROW_ADVICE)


def softmax_row(failing: FailingOp) -> Diagnosis | None:
    if not failing.origin.masks or failing.kernel not in ("_softmax", "_log_softmax"):
        return None
    scores = failing.tensor("self")
    if scores is None or not (rows := (scores == -math.inf).all(failing.call.get("dim"))).any():
        return None
    headline = f"{failing.op} was given a row that is all masked"
    return Diagnosis("infinite-constant", headline, _dead_rows(rows, "its input"), _ROW_ADVICE)


def _dead_rows(rows: Tensor, whole: str) -> str:
    count = int(rows.sum())
    which = f"Row {list(first_index(rows))} of {whole}" if rows.dim() else whole.capitalize()
    others = f" (one of {count:,} such rows)" if count > 1 else ""
    return f"{which} is masked throughout{others}, so softmax divides exp(-inf) = 0 by a sum of 0."


def arithmetic(failing: FailingOp) -> Diagnosis | None:
    if not failing.origin.masks:
        return None
    values = [number(operand.value) for operand in failing.operands if operand.value is not None]
    sign = {"mul": "*", "add": "+", "sub": "-", "div": "/"}.get(failing.kernel)
    if sign and len(values) == 2:
        sum_ = f"{values[0]} {sign} {values[1] if values[1][0] != '-' else f'({values[1]})'}"
        explanation = f"The infinity was put there on purpose, but {sum_} has no value."
    else:
        explanation = "The infinity was put there on purpose, but this op makes inf - inf or 0 * inf of it."
    advice = "Mask with a large finite number, or fill the masked entries with 0 before this op."
    return Diagnosis(
        "infinite-constant", f"{failing.op} turned a deliberate infinity into NaN", explanation, advice
    )
