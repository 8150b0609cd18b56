"""Elementwise functions: their domains, poles and singular points."""

from __future__ import annotations

import math
from dataclasses import replace

from whynan.ops.spec import Argument, Interval, OpSpec, SafeForm, Singularity, rows_like
from whynan.ops.spec import OperandRole as Role

_CLAMPED = OpSpec("", safe_form=SafeForm.CLAMP)
_LOG = replace(_CLAMPED, domain=Interval(0), poles=(0,), restores_range=True, logarithmic=True)
_ARC = replace(_CLAMPED, domain=Interval(-1, 1), singular_at=(-1, 1))
_GAMMA = OpSpec("", poles=(0,), poles_at_negative_integers=True)
_SCALED_LOG = replace(
    _CLAMPED,
    roles={"self": Role.FACTOR, "other": Role.LOG_ARGUMENT},
    critical=Argument("other", 1),
    logarithmic=True,
)
_EXPONENTIAL = OpSpec("", total=True, grows_toward=(math.inf,), widens=True)
_CLAMP = OpSpec("", clamps=True, cannot_go_bad=True)
_OFF_THE_ORIGIN = "Keep its two operands from both being 0."

ROWS = [
    replace(_LOG, name="log", derivative="1 / x"),
    replace(_LOG, name="log2", derivative="1 / (x log(2))"),
    replace(_LOG, name="log10", derivative="1 / (x log(10))"),
    replace(_LOG, name="log1p", domain=Interval(-1), poles=(-1,)),
    replace(
        _SCALED_LOG,
        name="xlogy",
        formula="log(x)",
        domain=Interval(0),
        poles=(0,),
        singularity=Singularity(
            "The derivatives of xlogy(x, y) are log(y) and x / y, and y is 0 here.",
            "Clamp the argument of the logarithm to just above 0.",
        ),
    ),
    replace(
        _SCALED_LOG,
        name="xlog1py",
        kernels=("special_xlog1py",),
        formula="log1p(x)",
        domain=Interval(-1),
        poles=(-1,),
    ),
    replace(
        _CLAMPED,
        name="entr",
        kernels=("special_entr",),
        domain=Interval(0),
        singular_at=(0,),
        derivative="-log(x) - 1",
    ),
    replace(
        _CLAMPED,
        name="sqrt",
        domain=Interval(0),
        singular_at=(0,),
        derivative="1 / (2 sqrt(x))",
        restores_range=True,
    ),
    replace(
        _CLAMPED,
        name="rsqrt",
        domain=Interval(0),
        poles=(0,),
        derivative="-0.5 / x ** 1.5",
        restores_range=True,
    ),
    replace(_ARC, name="acos", aliases=("arccos",), derivative="-1 / sqrt(1 - x ** 2)"),
    replace(_ARC, name="asin", aliases=("arcsin",), derivative="1 / sqrt(1 - x ** 2)"),
    replace(
        _CLAMPED,
        name="acosh",
        aliases=("arccosh",),
        domain=Interval(1),
        singular_at=(1,),
        derivative="1 / sqrt(x ** 2 - 1)",
    ),
    replace(_CLAMPED, name="atanh", aliases=("arctanh",), domain=Interval(-1, 1), poles=(-1, 1)),
    replace(_CLAMPED, name="erfinv", domain=Interval(-1, 1), poles=(-1, 1)),
    replace(_CLAMPED, name="logit", domain=Interval(0, 1), poles=(0, 1), logarithmic=True),
    replace(_CLAMPED, name="ndtri", kernels=("special_ndtri",), domain=Interval(0, 1), poles=(0, 1)),
    replace(
        _CLAMPED,
        name="modified_bessel_k1",
        kernels=("special_modified_bessel_k1",),
        domain=Interval(0),
        poles=(0,),
    ),
    replace(_GAMMA, name="lgamma", aliases=("gammaln",)),
    replace(_GAMMA, name="digamma", aliases=("psi",)),
    replace(_GAMMA, name="polygamma", critical=Argument("self", 1)),
    OpSpec(
        "atan2",
        aliases=("arctan2",),
        critical=Argument("other", 1),
        safe_form=SafeForm.OFFSET_POINT,
        singularity=Singularity(
            "The derivative of atan2(y, x) divides by x ** 2 + y ** 2, which is 0 or too small here.",
            _OFF_THE_ORIGIN,
        ),
    ),
    OpSpec(
        "hypot",
        total=True,
        safe_form=SafeForm.ROOT_OF_CLAMPED_SQUARES,
        singularity=Singularity(
            "The derivative of hypot(x, y) divides by hypot(x, y), which is 0 here.", _OFF_THE_ORIGIN
        ),
    ),
    OpSpec(
        "angle",
        safe_form=SafeForm.REPLACE_TINY,
        singularity=Singularity(
            "The derivative of angle(z) divides by |z| ** 2, which is 0 or has underflowed to 0.",
            "Replace values of a tiny magnitude by a constant before taking their angle.",
        ),
    ),
    replace(_EXPONENTIAL, name="exp", never_zero=True, saturates=True, is_one_at_zero=True),
    replace(_EXPONENTIAL, name="exp2", never_zero=True),
    replace(_EXPONENTIAL, name="expm1"),
    *rows_like(replace(_EXPONENTIAL, grows_toward=(-math.inf, math.inf)), "sinh cosh"),
    OpSpec(
        "sigmoid",
        aliases=("expit",),
        never_zero=True,
        saturates=True,
        cannot_go_bad=True,
        keeps_finite=True,
        self_contained=True,
    ),
    OpSpec("sigmoid_backward", keeps_finite=True, self_contained=True),
    OpSpec("tanh", saturates=True, cannot_go_bad=True, keeps_finite=True, self_contained=True),
    *rows_like(OpSpec("", keeps_finite=True), "tanh_backward threshold_backward"),
    OpSpec("erf", saturates=True),
    OpSpec("cos", saturates=True, is_one_at_zero=True),
    OpSpec("erfc", never_zero=True),
    OpSpec("ndtr", kernels=("special_ndtr",), never_zero=True, saturates=True),
    OpSpec("softplus", never_zero=True, pointwise=True),
    replace(_CLAMP, name="clamp", aliases=("clip",), keeps_range=True),
    *rows_like(replace(_CLAMP, shown_as="clamp"), "clamp_min clamp_max"),
    *rows_like(_CLAMP, "maximum minimum"),
    replace(_CLAMP, name="relu", keeps_finite=True, self_contained=True),
    replace(_CLAMP, name="hardtanh", pointwise=True),
    OpSpec("threshold", clamps=True),
    OpSpec("leaky_relu", pointwise=True, cannot_go_bad=True),
    OpSpec(
        "log_sigmoid",
        kernels=("log_sigmoid_forward",),
        pointwise=True,
        returns_workspace=True,
        saturates_at_zero=True,
    ),
    OpSpec("_prelu_kernel", shown_as="prelu", pointwise=True),
    *rows_like(OpSpec("", pointwise=True), "complex polar hardswish gelu elu silu mish"),
]
