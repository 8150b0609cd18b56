"""Overflow, and what can be found out by experiment about an op that has no rule."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.points import PRODUCTS
from whynan.diagnosis.precision import MAX_ELEMENTS, widened
from whynan.diagnosis.wording import dtype_name, number
from whynan.ops.traits import names
from whynan.values import floats

# These have neither poles nor a restricted domain, once the rules before them have declined.
_TOTAL = set(PRODUCTS) | names(
    """add sub rsub mul div reciprocal pow exp exp2 expm1 sinh cosh lerp addcmul addcdiv hypot sum mean prod
    cumsum cumprod convolution convolution_backward _to_copy copy scalar_tensor native_dropout index_add
    scatter_add linalg_vector_norm mse_loss smooth_l1_loss huber_loss"""
)
_NUDGE = 1e-3


def plain_overflow(failing: FailingOp) -> Diagnosis | None:
    return _overflow(failing, _in_float64(failing)) if failing.kernel in _TOTAL else None


def by_experiment(failing: FailingOp) -> Diagnosis | None:
    exact = _in_float64(failing)
    if exact is None:
        return None
    if math.isfinite(exact):
        return _overflow(failing, exact)
    if _is_finite(_redone(failing, _shrunk)) and _largest_input(failing) > 100:
        return _overflow(failing, None)
    if _is_finite(_redone(failing, _nudged)):
        return Diagnosis(
            "divide-by-zero",
            f"{failing.op} was given operands that lie exactly on a pole",
            "whynan has no rule for this op, but found that it gives a finite result once they are nudged.",
            "Look for a zero, or for equal values, that this op divides by.",
            failing.most_extreme(),
        )
    return None


def unexplained(failing: FailingOp) -> Diagnosis:
    return Diagnosis(
        None,
        f"{failing.op} made {failing.origin.value} from finite operands",
        f"whynan has no rule that says why. Its operands reach {number(_largest_input(failing))}.",
        "Check the operands against what the op's documentation requires.",
        failing.most_extreme(),
    )


def _overflow(failing: FailingOp, exact: float | None) -> Diagnosis:
    name, limit = dtype_name(failing.dtype), torch.finfo(failing.dtype).max
    if failing.kernel == "exp":
        explanation = (
            f"exp(x) passes the end of {name}, {number(limit)}, once x is above {math.log(limit):.4g}."
        )
    elif exact is not None and limit < exact < math.inf:
        explanation = f"The true magnitude is {number(exact)}, and {name} ends at {number(limit)}."
    else:
        largest = number(_largest_input(failing))
        explanation = f"Its operands reach {largest}, and a value on the way passed {number(limit)}."
    if name == "float16":
        advice = "Do this op in float32, scale its operands down first, or use bfloat16 for its wider range."
    elif failing.kernel == "exp":
        advice = "Find why the exponent is so large; bound it, or stay in log space (logsumexp, softplus)."
    else:
        advice = "Find why the operands are so extreme: unscaled data, or something that grows without bound."
    divides = failing.kernel in ("div", "reciprocal", "addcdiv", "pow")
    bad_operand = failing.most_extreme() if divides else failing.largest()
    return Diagnosis("overflow", f"{failing.op} overflowed {name}", explanation, advice, bad_operand)


def _largest_input(failing: FailingOp) -> float:
    intact = (failing.evidence.intact(failing.call, tensor) for tensor in failing.call.inputs())
    found = (values for values in map(floats, intact) if values is not None and values.numel())
    return max((float(torch.linalg.vector_norm(values, math.inf)) for values in found), default=0.0)


def _in_float64(failing: FailingOp) -> float | None:
    return _redone(failing, lambda tensor: tensor)


def _redone(failing: FailingOp, change: Any) -> float | None:
    """The magnitude of the element when the op runs in float64 on changed operands, if it can be run."""
    call, index = failing.recorded, failing.index
    if call is None or not call.repeatable:
        return None
    if call.op.pointwise and not call.op.schema.outs and failing.operands:
        given = iter([operand for operand in failing.operands if operand.tensor is not None])

        def one_element(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.new_zeros(()) if name in call.op.unread else value[next(given).at]  # type: ignore[union-attr]

        call, index = call.substituted(one_element), ()
    if sum(tensor.numel() for tensor in call.inputs()) > MAX_ELEMENTS:
        return None
    wide = widened(call)
    try:
        outputs = wide.rerun(lambda _, value: value if floats(value) is None else change(value))
        return float(outputs[failing.evidence.output][index].abs())
    except (RuntimeError, IndexError):
        return None


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _shrunk(tensor: Tensor) -> Tensor:
    return tensor / tensor.abs().max().clamp(min=1) if tensor.numel() else tensor


def _nudged(tensor: Tensor) -> Tensor:
    ripple = (
        torch.arange(tensor.numel(), device=tensor.device).square().remainder(17).add(1).view(tensor.shape)
    )
    return tensor + _NUDGE * ripple / 17
