"""The rules that say why an op made a bad value. Each returns a `Diagnosis`, or None to decline."""

from __future__ import annotations

from collections.abc import Callable

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.rules import functions, fused, general, masks, reductions

Rule = Callable[[FailingOp], Diagnosis | None]

RULES: tuple[Rule, ...] = (
    general.into_float8,
    masks.attention_row,
    masks.softmax_row,
    masks.arithmetic,
    reductions.over_nothing,
    reductions.divided_by_no_count,
    reductions.too_few_for_a_deviation,
    functions.division,
    functions.power,
    functions.pole_or_domain,
    fused.ctc_lengths,
    fused.weight_norm,
    fused.normalization,
    fused.known_failure,
    general.plain_overflow,
    general.by_experiment,
)


def diagnose(failing: FailingOp) -> Diagnosis:
    """Return the answer of the first rule that has one."""
    return next(filter(None, (rule(failing) for rule in RULES)), None) or general.unexplained(failing)
