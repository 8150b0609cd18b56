"""Reductions, and the ops that compare, test and rank values."""

from __future__ import annotations

from dataclasses import replace

from whynan.ops.spec import Family, OpSpec, Reduction, SafeForm, Singularity, rows_like

_SUM = OpSpec("", reduction=Reduction.SUM, total=True, sums=True, keeps_range=True)
_PRODUCT = OpSpec("", total=True, multiplies=True, widens=True)
_DEVIATION = OpSpec("", family=Family.DEVIATION)
_COMPARISON = OpSpec("", compares=True, combines_tests=True)

ROWS = [
    replace(_SUM, name="sum", widens=True, self_contained=True, combines_tests=True),
    replace(_SUM, name="mean"),
    OpSpec("cumsum", total=True, keeps_range=True),
    replace(_PRODUCT, name="prod", reduction=Reduction.PRODUCT, keeps_range=True),
    replace(_PRODUCT, name="cumprod", reduction=Reduction.RUNNING_PRODUCT),
    OpSpec("nansum", reduction=Reduction.MAGNITUDE, skips_nan=True, discards=True),
    OpSpec("nanmedian", skips_nan=True, discards=True),
    OpSpec(
        "norm",
        kernels=("linalg_vector_norm",),
        aliases=("vector_norm",),
        reduction=Reduction.MAGNITUDE,
        singularity=Singularity(
            "The derivatives of a norm divide by the norm, which is 0 here.",
            "Use sqrt(sum(x ** 2) + epsilon).",
        ),
        safe_form=SafeForm.ROOT_OF_CLAMPED_SQUARES,
        total=True,
        widens=True,
    ),
    replace(
        _DEVIATION,
        name="std",
        reduction=Reduction.MAGNITUDE,
        safe_form=SafeForm.ROOT_OF_CLAMPED_SQUARES,
        singularity=Singularity(
            "The derivative of std divides by std, which is 0 where all elements are equal.",
            "Use sqrt(var + epsilon).",
        ),
    ),
    replace(_DEVIATION, name="var", reduction=Reduction.MAGNITUDE, widens=True),
    *rows_like(_DEVIATION, "std_mean var_mean"),
    *rows_like(OpSpec("", in_log_space=True), "logsumexp logaddexp logcumsumexp"),
    OpSpec("max", reduction=Reduction.MAX, may_choose=True, combines_tests=True),
    OpSpec("min", reduction=Reduction.MIN, may_choose=True, combines_tests=True),
    OpSpec("amax", reduction=Reduction.MAX, combines_tests=True),
    OpSpec("amin", reduction=Reduction.MIN, combines_tests=True),
    OpSpec("sort", may_choose=True),
    *rows_like(OpSpec("", chooses=True), "argmax argmin topk"),
    *rows_like(replace(_COMPARISON, tests_finiteness=True), "eq ne"),
    *rows_like(_COMPARISON, "gt ge lt le"),
    *rows_like(OpSpec("", compares=True), "equal allclose isclose"),
    OpSpec("isnan", detects="nan", tests_finiteness=True),
    *rows_like(OpSpec("", detects="inf", tests_finiteness=True), "isinf isposinf isneginf"),
    OpSpec("nan_to_num", tests_finiteness=True, discards=True),
    *rows_like(
        OpSpec("", combines_tests=True),
        "any all count_nonzero logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or",
    ),
    OpSpec("item", kernels=("_local_scalar_dense",), to_python=True),
]
