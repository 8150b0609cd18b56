"""The table of rewrites. Each yields the candidate edits that suit a finding, usually none."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.rewrites import (
    boundaries,
    branches,
    factorizations,
    identities,
    in_place,
    inputs,
    limits,
    masks,
    missing_values,
    norms,
    optimizer,
    precision,
    reductions,
    scales,
    training,
)

Rewrite = Callable[[RewriteContext], Iterable[Candidate]]

# The best come first: those that leave the mathematics as it is, then those that change it the least.
REWRITES: tuple[Rewrite, ...] = (
    training.reset_gradients,
    training.reset_by_hand,
    optimizer.larger_adam_epsilon,
    training.lower_rate,
    in_place.without_the_write,
    inputs.initialise,
    missing_values.mask_first,
    inputs.impute,
    scales.positive_scale,
    factorizations.jitter,
    identities.stable_form,
    identities.exact_complement,
    masks.fitting_mask,
    precision.widen_expression,
    precision.wider_format,
    branches.safe_input,
    reductions.empty_mean,
    reductions.population_deviation,
    reductions.zero_infinity,
    masks.finite_mask,
    masks.tolerant_attention,
    norms.smooth_norm,
    norms.smooth_hypot,
    norms.larger_epsilon,
    norms.distinct_spectrum,
    limits.quotient_at_its_limit,
    boundaries.stay_inside,
)
