"""The table of rules. Each looks at a failing and gives a diagnosis or declines; the first to answer wins."""

from __future__ import annotations

from collections.abc import Callable

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.rules import functions, fused, general, masks, reductions

Rule = Callable[[FailingOp], Diagnosis | None]

RULES: tuple[Rule, ...] = (
    masks.attention_row,
    masks.softmax_row,
    masks.arithmetic,
    reductions.ignored_targets,
    reductions.ignored_targets_summed,
    reductions.too_few_for_a_deviation,
    reductions.over_nothing,
    functions.division,
    functions.power,
    functions.restricted_domain,
    fused.ctc_lengths,
    fused.normalization,
    fused.optimizer_epsilon,
    fused.singular_matrix,
    general.plain_overflow,
    general.by_experiment,
)


def diagnose(failing: FailingOp) -> Diagnosis:
    return next(filter(None, (rule(failing) for rule in RULES)), None) or general.unexplained(failing)
