"""Means and deviations of too few elements."""

from __future__ import annotations

import math
from dataclasses import replace

from whynan.diagnosis import points, precursors, wording
from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.results.finding import BadValue


def ignored_targets(failing: FailingOp) -> Diagnosis | None:
    if not failing.kernel.startswith("nll_loss") or failing.origin.value != BadValue.NAN:
        return None
    targets, ignored = failing.tensor("target"), failing.call.get("ignore_index")
    if targets is None or not targets.numel():
        return None
    bad_operand = None
    if (targets == ignored).all():
        reason = f"All {targets.numel():,} targets equal ignore_index ({ignored})"
    elif (weights := failing.tensor("weight")) is not None and weights[
        targets[targets != ignored]
    ].sum() == 0:
        reason = "The class weights of this batch's targets sum to 0"
        first = (int(targets[targets != ignored][0]),)
        bad_operand = points.point(
            failing.evidence, failing.call, "weight", failing.call.get("weight"), first
        )
    else:
        return None
    return Diagnosis(
        "empty-reduction",
        f"{failing.op} has no target to average over",
        f"{reason}, so the mean is 0 / 0.",
        'Make sure each batch keeps a target, or use reduction="sum" and divide by a count of at least 1.',
        bad_operand,
    )


def ignored_targets_summed(failing: FailingOp) -> Diagnosis | None:
    """The same mean taken by hand, as the Hugging Face Trainer takes it over accumulated batches."""
    if failing.kernel != "div" or (count := failing.operand("other")) is None or count.value != 0:
        return None
    for step in precursors.steps_behind(failing.evidence, failing.operand("self")):
        if diagnosis := ignored_targets(replace(failing, call=step.call)):
            advice = "Make sure each batch keeps a target (truncation can cut them all off), or skip it."
            return replace(diagnosis, advice=advice)
    return None


def too_few_for_a_deviation(failing: FailingOp) -> Diagnosis | None:
    if failing.kernel not in ("std", "var", "std_mean", "var_mean"):
        return None
    shape = failing.call.args[0].shape
    count = math.prod(shape[dim] for dim in points.reduced_dims(failing.call))
    correction = failing.call.get("correction")
    correction = int(failing.call.get("unbiased", True)) if correction is None else correction
    if not 0 < count <= correction:
        return None
    return Diagnosis(
        "empty-reduction",
        f"{failing.op} was taken over {'a single element' if count == 1 else f'only {count} elements'}",
        f"It divides by n - {correction:g}, and n is {count}: {failing.names['self']} has shape {list(shape)}.",
        "Pass correction=0, or treat groups this small apart.",
    )


def over_nothing(failing: FailingOp) -> Diagnosis | None:
    advice = (
        "Skip this term when there is nothing in it, or take the sum and divide by a count of at least 1."
    )
    if wording.op_name(failing.call.site) == "nanmean" and failing.kernel == "div":
        explanation = "Every element of the group is NaN, so none is left and the mean is 0 / 0."
        return Diagnosis("empty-reduction", "nanmean has nothing to average", explanation, advice)
    empty = [
        (name, t)
        for name, t in failing.call.operands()
        if getattr(t, "shape", None) is not None and not t.numel()
    ]
    if not empty or failing.call.op.pointwise:
        return None
    name, tensor = empty[0]
    explanation = (
        f"Here {failing.names[name]} has shape {list(tensor.shape)}, and a mean of no elements is 0 / 0."
    )
    return Diagnosis("empty-reduction", f"{failing.op} was taken over no elements", explanation, advice)
