"""Bad values made by one of autograd's formulas, told in terms of the forward op that the user wrote."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from whynan.diagnosis import points, precursors
from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.rules import diagnose
from whynan.diagnosis.wording import dtype_name, kernel_name, number, op_phrase
from whynan.graph.sites import Site
from whynan.ops.traits import CASTS, SELECTS, SLICES
from whynan.results.finding import Operand
from whynan.values import Index, broadcast_index, broadcasts_to, unravel

_EPSILON = "Add a small epsilon inside it, so that its operand is never exactly 0."
_INSIDE = "Clamp its operand to just inside the domain, by an epsilon that the dtype can hold."
_FORMULAS = {
    "sqrt": ("The derivative of sqrt(x) is 1 / (2 sqrt(x)), which is infinite at 0.", _EPSILON),
    "pow": ("The derivative of x ** p is p * x ** (p - 1), which is infinite at 0 when p < 1.", _EPSILON),
    "acos": ("The derivative of acos(x) is -1 / sqrt(1 - x ** 2), which is infinite at 1 and -1.", _INSIDE),
    "asin": ("The derivative of asin(x) is 1 / sqrt(1 - x ** 2), which is infinite at 1 and -1.", _INSIDE),
    "acosh": ("The derivative of acosh(x) is 1 / sqrt(x ** 2 - 1), which is infinite at 1.", _INSIDE),
    "atan2": (
        "The derivative of atan2(y, x) divides by x ** 2 + y ** 2, which is 0 here.",
        "Keep x and y from both being 0.",
    ),
    "hypot": (
        "The derivative of hypot(x, y) divides by hypot(x, y), which is 0 here.",
        "Keep x and y from both being 0.",
    ),
    "angle": (
        "The derivative of angle(z) divides by |z| ** 2, which is 0 or has underflowed to 0.",
        "Replace values of a tiny magnitude by a constant before taking their angle.",
    ),
    "norm": (
        "The derivatives of a norm divide by the norm, which is 0 here.",
        "Use sqrt(sum(x ** 2) + epsilon).",
    ),
    "std": (
        "The derivative of std divides by std, which is 0 where all elements are equal.",
        "Use sqrt(var + epsilon).",
    ),
    "xlogy": (
        "The derivatives of xlogy(x, y) are log(y) and x / y, and y is 0 here.",
        "Clamp y to just above 0.",
    ),
}
_STEEP = {
    "div": "The derivative of a / b by b is -a / b ** 2, and b is tiny.",
    "reciprocal": "The derivative of 1 / x is -1 / x ** 2, and x is tiny.",
    "log": "The derivative of log(x) is 1 / x, and x is tiny.",
    "rsqrt": "The derivative of rsqrt(x) is -0.5 / x ** 1.5, and x is tiny.",
}
_EXTREME = 4
"""An operand this far from 1, on a log scale, is to blame for an overflow in the derivative."""
_SPECTRA = {"eigh": "eigenvalues", "eig": "eigenvalues", "svd": "S"}


def forward_op(failing: FailingOp) -> FailingOp | None:
    """The forward op at the same element, where its elements line up with the formula's."""
    forward = failing.evidence.forward
    if forward is None or not forward.outputs():
        return None
    output, bad = forward.outputs()[0], failing.evidence.bad
    if broadcasts_to(bad, output.shape) and forward.op.pointwise:
        return FailingOp(
            failing.origin, failing.evidence, forward, (0,) * (output.dim() - bad.dim()) + failing.index
        )
    if forward.op.name in points.REDUCTIONS and output.shape == bad.shape:
        return FailingOp(failing.origin, failing.evidence, forward, failing.index)
    return None


def diagnose_derivative(failing: FailingOp) -> Diagnosis:
    """`failing` is the step of the formula that went bad."""
    home = failing.call.site.home
    which = "second derivative" if failing.call.site.order == 2 else "derivative"
    if failing.evidence.is_gradient_sum or home.op.name == "backward":
        limit = f"{dtype_name(failing.dtype)} ends at {number(torch.finfo(failing.dtype).max)}"
        if failing.kernel in CASTS:
            explanation = (
                f"A hook casts the gradients, as DDP's compression does. They were finite, but {limit}."
            )
            return Diagnosis(
                "overflow", "a cast of the gradients overflowed", explanation, _too_large(failing)
            )
        explanation = f"The gradients that reach one tensor are added up. Each was finite, but {limit}."
        return Diagnosis(
            "overflow",
            f"a sum of gradients overflowed at {op_phrase(home)}",
            explanation,
            _too_large(failing),
        )
    if failing.origin.masks:
        what = {"mul": "0 * inf", "sub": "inf - inf"}.get(failing.kernel, "inf - inf or 0 * inf")
        return Diagnosis(
            "infinite-constant",
            f"the {which} of {op_phrase(home)} turned a deliberate infinity into NaN",
            f"The forward pass could live with the infinity, but the derivative's formula computes {what}.",
            "Use a large finite number in place of the infinity.",
        )
    forward = forward_op(failing)
    return (
        _equal_values(failing, which)
        or _overflow(failing, forward, which)
        or _singular(failing, forward, which)
    )


def _equal_values(failing: FailingOp, which: str) -> Diagnosis | None:
    home = failing.call.site.home
    spectrum = failing.evidence.saved.get(_SPECTRA.get(kernel_name(home), ""))
    if spectrum is None or spectrum.shape[-1] < 2:
        return None
    kind = "singular values" if kernel_name(home) == "svd" else "eigenvalues"
    gaps = (spectrum[..., :, None] - spectrum[..., None, :]).abs()
    gaps.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
    *matrix, first, second = at = unravel(int(gaps.argmin()), gaps.shape)
    if gaps[at] > torch.finfo(gaps.dtype).eps * spectrum.abs().max():
        return None
    where = f" of matrix {matrix}" if matrix else ""
    return Diagnosis(
        "singular-gradient",
        f"{op_phrase(home)} has no {which} where two {kind} are equal",
        f"The derivative of the vectors divides by the gaps between {kind}, and numbers {first} and "
        f"{second}{where} are both {number(spectrum[(*matrix, first)].item())}.",
        "Separate the values, for instance by adding a small ramp to the diagonal, or use the values alone.",
    )


def _overflow(failing: FailingOp, forward: FailingOp | None, which: str) -> Diagnosis | None:
    home = failing.call.site.home
    kernel, inner = kernel_name(home), diagnose(failing)
    bad_operand = forward.most_extreme() if forward else None
    at_a_pole = kernel == "angle" or (
        kernel in _FORMULAS and bad_operand is not None and bad_operand.value == 0
    )
    if inner.cause != "overflow" or at_a_pole:
        return None
    if forward and kernel == "div":
        bad_operand = forward.operand("other")
    if (
        forward is None
        or forward.call.site.node
        or not bad_operand
        or not _EXTREME < bad_operand.extremity < math.inf
    ):
        lead, advice, bad_operand = (
            f"The forward value was finite, but not its {which}.",
            _too_large(failing),
            None,
        )
    else:
        lead = _STEEP.get(kernel, f"The forward value was finite, but its {which} is too steep here.")
        advice = "Keep the operand from getting so extreme, work with its logarithm, or use a wider dtype."
    headline = f"the {which} of {op_phrase(home)} overflowed {dtype_name(failing.dtype)}"
    return Diagnosis("overflow", headline, f"{lead} {inner.explanation}", advice, bad_operand)


def _too_large(failing: FailingOp) -> str:
    if failing.dtype == torch.float16:
        return "Use float32 or bfloat16 here, or scale the loss down."
    return "Find why the gradient grows so large. Clipping cannot help: it comes after the backward pass."


def _singular(failing: FailingOp, forward: FailingOp | None, which: str) -> Diagnosis:
    home = failing.call.site.home
    general = (f"The forward value is finite, but its {which} is not.", "Keep the operand off that point.")
    explanation, advice = _FORMULAS.get(kernel_name(home), general)
    bad_operand = forward.most_extreme() if forward else None
    base = forward.operand("self") if forward and kernel_name(home) == "pow" else None
    if kernel_name(home) == "pow" and failing.call.site.order == 2:
        explanation = "The second derivative of x ** p has the factor x ** (p - 2), infinite at 0 when p < 2."
    if base and base.value and base.value.real < 0:
        bad_operand, advice = base, "Keep the base positive where the exponent is learned."
        explanation = "The derivative of x ** p by p is x ** p * log(x), which is NaN for x < 0."
    value = bad_operand.value if bad_operand else None
    at = f"at exactly {number(value)}" if value is not None and value in (0, 1, -1) else "here"
    return Diagnosis(
        "singular-gradient", f"{op_phrase(home)} has no finite {which} {at}", explanation, advice, bad_operand
    )


def operands_shown(failing: FailingOp, forward: FailingOp | None) -> list[Operand]:
    """Beside the forward operands: the incoming gradient, and what the node saved if they are lost."""
    evidence, shown = failing.evidence, []
    if forward is None and failing.call.site.home.op.pointwise:
        for name, tensor in evidence.saved.items():
            if (at := _aligned(failing, tensor)) is not None:
                shown.append(Operand("input" if name == "self" else name, number(tensor[at].item())))
    if (incoming := incoming_gradient(failing)) is not None and incoming.value is not None:
        shown.append(Operand("gradient in", number(incoming.value)))
    return shown


def incoming_gradient(failing: FailingOp) -> points.Point | None:
    gradient = failing.evidence.gradient
    if (
        gradient is None
        or not failing.call.site.home.op.pointwise
        or (at := _aligned(failing, gradient)) is None
    ):
        return None
    return points.point(failing.evidence, failing.call, "gradient", gradient, at)


def _aligned(failing: FailingOp, tensor: Tensor) -> Index | None:
    return (
        broadcast_index(failing.index, tensor.shape)
        if broadcasts_to(tensor, failing.evidence.bad.shape)
        else None
    )


def zeroed_by(failing: FailingOp) -> Site | None:
    """The forward op that masked this element out, where that is why its incoming gradient is 0."""
    incoming = incoming_gradient(failing)
    if incoming is None or incoming.value != 0:
        return None
    for step in precursors.steps_behind(failing.evidence, incoming):
        forward = step.call.site.node
        if step.value != 0 or forward is None:
            break
        if forward.op.name in SELECTS | SLICES:
            return forward
    return None
