"""Means and deviations of too few elements."""

from __future__ import annotations

import math
from dataclasses import replace

from whynan.diagnosis import points, precursors, wording
from whynan.diagnosis.scene import Ruling, Scene


def ignored_targets(scene: Scene) -> Ruling | None:
    if not scene.kernel.startswith("nll_loss") or scene.source.value != "NaN":
        return None
    targets, ignored = scene.tensor("target"), scene.call.get("ignore_index")
    if targets is None or not targets.numel():
        return None
    culprit = None
    if (targets == ignored).all():
        reason = f"All {targets.numel():,} targets equal ignore_index ({ignored})"
    elif (weights := scene.tensor("weight")) is not None and weights[targets[targets != ignored]].sum() == 0:
        reason = "The class weights of this batch's targets sum to 0"
        first = (int(targets[targets != ignored][0]),)
        culprit = points.point(scene.evidence, scene.call, "weight", scene.call.get("weight"), first)
    else:
        return None
    return Ruling(
        "empty-reduction",
        f"{scene.op} has no target to average over",
        f"{reason}, so the mean is 0 / 0.",
        'Make sure each batch keeps a target, or use reduction="sum" and divide by a count of at least 1.',
        culprit,
    )


def ignored_targets_summed(scene: Scene) -> Ruling | None:
    """The same mean taken by hand, as the Hugging Face Trainer takes it over accumulated batches."""
    if scene.kernel != "div" or (count := scene.operand("other")) is None or count.value != 0:
        return None
    for step in precursors.steps_behind(scene.evidence, scene.operand("self")):
        if ruling := ignored_targets(replace(scene, call=step.call)):
            advice = "Make sure each batch keeps a target (truncation can cut them all off), or skip it."
            return replace(ruling, advice=advice)
    return None


def too_few_for_a_deviation(scene: Scene) -> Ruling | None:
    if scene.kernel not in ("std", "var", "std_mean", "var_mean"):
        return None
    shape = scene.call.args[0].shape
    count = math.prod(shape[dim] for dim in points.reduced_dims(scene.call))
    correction = scene.call.get("correction")
    correction = int(scene.call.get("unbiased", True)) if correction is None else correction
    if not 0 < count <= correction:
        return None
    return Ruling(
        "empty-reduction",
        f"{scene.op} was taken over {'a single element' if count == 1 else f'only {count} elements'}",
        f"It divides by n - {correction:g}, and n is {count}: {scene.names['self']} has shape {list(shape)}.",
        "Pass correction=0, or treat groups this small apart.",
    )


def over_nothing(scene: Scene) -> Ruling | None:
    advice = (
        "Skip this term when there is nothing in it, or take the sum and divide by a count of at least 1."
    )
    if wording.op_name(scene.call.site) == "nanmean" and scene.kernel == "div":
        explanation = "Every element of the group is NaN, so none is left and the mean is 0 / 0."
        return Ruling("empty-reduction", "nanmean has nothing to average", explanation, advice)
    empty = [
        (name, t)
        for name, t in scene.call.operands()
        if getattr(t, "shape", None) is not None and not t.numel()
    ]
    if not empty or scene.call.op.pointwise:
        return None
    name, tensor = empty[0]
    explanation = (
        f"Here {scene.names[name]} has shape {list(tensor.shape)}, and a mean of no elements is 0 / 0."
    )
    return Ruling("empty-reduction", f"{scene.op} was taken over no elements", explanation, advice)
