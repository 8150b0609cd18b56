"""Poles and domains of elementwise functions."""

from __future__ import annotations

import math
from typing import NamedTuple

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.wording import in_a_sentence, number
from whynan.results.finding import BadValue

_ROUNDING = 1e-3
"""An operand this close to the domain was meant to be inside it."""


class Domain(NamedTuple):
    low: float
    high: float
    poles: tuple[float, ...] = ()
    argument: str = "self"


_POSITIVE = Domain(0, math.inf, (0,))
DOMAINS = {
    **dict.fromkeys(["log", "log2", "log10", "rsqrt"], _POSITIVE),
    **dict.fromkeys(["acos", "asin"], Domain(-1, 1)),
    **dict.fromkeys(["atanh", "erfinv"], Domain(-1, 1, (-1, 1))),
    **dict.fromkeys(["logit", "special_ndtri"], Domain(0, 1, (0, 1))),
    "sqrt": Domain(0, math.inf),
    "log1p": Domain(-1, math.inf, (-1,)),
    "acosh": Domain(1, math.inf),
    "xlogy": Domain(0, math.inf, (0,), "other"),
    "special_xlog1py": Domain(-1, math.inf, (-1,), "other"),
    "special_entr": Domain(0, math.inf),
}
_DENOMINATORS = {"reciprocal": "self", "addcdiv": "tensor2"}
_DENOMINATORS |= dict.fromkeys(["div", "floor_divide", "remainder", "fmod"], "other")


def division(failing: FailingOp) -> Diagnosis | None:
    denominator = failing.operand(_DENOMINATORS.get(failing.kernel, ""))
    if denominator is None or denominator.value:
        return None
    name = in_a_sentence(failing.names[denominator.argument])
    if failing.evidence.result.isnan():
        headline = f"{failing.op} computed 0 / 0"
        explanation = f"The numerator and {name} are both 0, and 0 / 0 has no value."
    else:
        headline = f"{failing.op} has 0 as its denominator"
        explanation = f"Here {name} is exactly 0, and x / 0 is infinite."
    advice = (
        f"Decide what the result should be where {name} is 0, or keep it from 0 with a clamp or an epsilon."
    )
    return Diagnosis("divide-by-zero", headline, explanation, advice, denominator)


def power(failing: FailingOp) -> Diagnosis | None:
    base, exponent = failing.operand("self"), failing.operand("exponent")
    if failing.kernel != "pow" or base is None or exponent is None or exponent.value is None:
        return None
    name, raised = in_a_sentence(failing.names["self"]), number(exponent.value)
    if base.value is None:  # overwritten, so the result has to tell
        is_zero, is_negative = (
            exponent.value.real < 0 and failing.origin.value != BadValue.NAN,
            failing.origin.value == BadValue.NAN,
        )
    else:
        is_zero, is_negative = base.value == 0, isinstance(base.value, int | float) and base.value < 0
    if is_zero:
        explanation = f"0 ** {raised} is 1 / 0 ** {number(-exponent.value)}, which is infinite."
        advice = f"Replace {name} by a safe value where it is 0, before taking the power."
        return Diagnosis("divide-by-zero", f"{failing.op} raised 0 to {raised}", explanation, advice, base)
    if is_negative and failing.origin.value == BadValue.NAN:
        headline = f"{failing.op} raised a negative number to {raised}"
        explanation = "A negative number has no real fractional power."
        return Diagnosis(
            "domain",
            headline,
            explanation,
            _domain_advice(failing, name, abs(base.value or 1), "at least 0"),
            base,
        )
    return None


def restricted_domain(failing: FailingOp) -> Diagnosis | None:
    domain = DOMAINS.get(failing.kernel)
    if failing.kernel in ("lgamma", "digamma", "polygamma") and (operand := failing.operand("self")):
        at_pole = isinstance(operand.value, float) and operand.value <= 0 and operand.value.is_integer()
        domain = Domain(0, math.inf, (operand.value.real,)) if at_pole and operand.value is not None else None
    if domain is None or (operand := failing.operand(domain.argument)) is None:
        return None
    name, value = in_a_sentence(failing.names[domain.argument]), operand.value
    kernel = "log" if failing.kernel == "xlogy" else failing.kernel.removeprefix("special_")
    wanted = (
        f"at least {domain.low}" if domain.high == math.inf else f"between {domain.low} and {domain.high}"
    )
    wanted = "above 0" if domain is _POSITIVE else wanted
    if value in domain.poles or (value is None and failing.origin.value != BadValue.NAN):
        pole = number(domain.poles[0] if value is None else value)
        explanation = f"{kernel}(x) has a pole at {pole}: it goes to {failing.origin.value} there."
        advice = f"Keep {name} away from {pole}" + (
            ", or work with logarithms throughout." if "log" in kernel else "."
        )
        return Diagnosis(
            "divide-by-zero", f"{failing.op} was given exactly {pole}", explanation, advice, operand
        )
    if isinstance(value, complex) or (value is not None and domain.low <= value <= domain.high):
        return None
    excess = 1.0 if value is None else max(domain.low - value, value - domain.high)
    headline = f"{failing.op} was given {'a value' if value is None else number(value)}, outside its domain"
    explanation = f"{kernel}(x) has a real value only where x is {wanted}."
    return Diagnosis("domain", headline, explanation, _domain_advice(failing, name, excess, wanted), operand)


def _domain_advice(failing: FailingOp, name: str, excess: float, wanted: str) -> str:
    if failing.origin.phase == "optimizer" and not failing.call.site.direct:
        return (
            "The optimizer's own arithmetic did this. Try other settings, a wider dtype or another optimizer."
        )
    if excess < _ROUNDING and failing.float64_avoids is not False:
        return f"It is only {number(excess)} outside. If that is rounding, clamp {name} into the domain."
    return f"Find out why {name} is not {wanted}. This is not rounding, so a clamp would hide a mistake."
