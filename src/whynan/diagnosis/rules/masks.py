"""Deliberate infinities that turned into NaN."""

from __future__ import annotations

import math

from torch import Tensor

from whynan.diagnosis.scene import Ruling, Scene
from whynan.diagnosis.wording import number
from whynan.tracing.values import first_index

_ROW_ADVICE = (
    "Leave each row one unmasked entry, or mask with a large finite number such as finfo(dtype).min."
)
_ATTENTION = ("_scaled_dot_product", "_transformer_encoder_layer", "_native_multi_head", "_masked_softmax")


def attention_row(scene: Scene) -> Ruling | None:
    mask = scene.tensor("mask", "attn_mask", "attn_bias") if scene.kernel.startswith(_ATTENTION) else None
    if mask is None:
        return None
    rows = (mask == -math.inf if mask.is_floating_point() else mask).all(-1)
    if not rows.any():
        return None
    headline = f"{scene.op} has a query whose keys are all masked"
    fused = " This fused kernel has no guard for that."
    return Ruling("infinite-constant", headline, _dead_rows(rows, "the mask") + fused, _ROW_ADVICE)


def softmax_row(scene: Scene) -> Ruling | None:
    if not scene.source.masks or scene.kernel not in ("_softmax", "_log_softmax"):
        return None
    scores = scene.tensor("self")
    if scores is None or not (rows := (scores == -math.inf).all(scene.call.get("dim"))).any():
        return None
    headline = f"{scene.op} was given a row that is all masked"
    return Ruling("infinite-constant", headline, _dead_rows(rows, "its input"), _ROW_ADVICE)


def _dead_rows(rows: Tensor, whole: str) -> str:
    count = int(rows.sum())
    which = f"Row {list(first_index(rows))} of {whole}" if rows.dim() else whole.capitalize()
    others = f" (one of {count:,} such rows)" if count > 1 else ""
    return f"{which} is masked throughout{others}, so softmax divides exp(-inf) = 0 by a sum of 0."


def arithmetic(scene: Scene) -> Ruling | None:
    if not scene.source.masks:
        return None
    values = [number(operand.value) for operand in scene.operands if operand.value is not None]
    sign = {"mul": "*", "add": "+", "sub": "-", "div": "/"}.get(scene.kernel)
    if sign and len(values) == 2:
        sum_ = f"{values[0]} {sign} {values[1] if values[1][0] != '-' else f'({values[1]})'}"
        explanation = f"The infinity was put there on purpose, but {sum_} has no value."
    else:
        explanation = "The infinity was put there on purpose, but this op makes inf - inf or 0 * inf of it."
    advice = "Mask with a large finite number, or fill the masked entries with 0 before this op."
    return Ruling(
        "infinite-constant", f"{scene.op} turned a deliberate infinity into NaN", explanation, advice
    )
