"""Kernels that do many steps at once, where the operands have to tell which step failed."""

from __future__ import annotations

import itertools

import torch

from whynan.diagnosis.scene import Ruling, Scene
from whynan.diagnosis.wording import dtype_name, number
from whynan.tracing.values import first_index


def ctc_lengths(scene: Scene) -> Ruling | None:
    if "ctc_loss" not in scene.kernel or scene.recorded is None or scene.call.site.node is not None:
        return None
    sample = scene.index[0]
    frames, lengths = (
        torch.as_tensor(scene.recorded.get(n)).tolist() for n in ("input_lengths", "target_lengths")
    )
    targets, length = scene.recorded.get("targets"), lengths[sample]
    labels = (targets[sample] if targets.dim() == 2 else targets[sum(lengths[:sample]) :])[:length].tolist()
    repeats = sum(left == right for left, right in itertools.pairwise(labels))
    if frames[sample] >= length + repeats:
        return None
    blanks = f", and {repeats} more for blanks between repeated labels" if repeats else ""
    return Ruling(
        "infeasible",
        f"{scene.op} has a target that is too long for its input",
        f"Sample {sample} has {frames[sample]} frames, but its target needs {length}{blanks}. "
        "No alignment exists, so its probability is 0 and its loss is infinite.",
        "Filter out such samples or downsample the input less. zero_infinity=True makes their loss 0.",
    )


def normalization(scene: Scene) -> Ruling | None:
    if "weight_norm" in scene.kernel and (direction := scene.tensor("v")) is not None:
        rows = (
            direction.movedim(scene.call.get("dim"), 0).flatten(1)
            if direction.dim() > 1
            else direction[:, None]
        )
        if (zero := (rows == 0).all(1)).any():
            explanation = f"It computes g * v / |v|, and slice {first_index(zero)[0]} of v is all zeros."
            headline = "weight normalization divided by a norm of 0"
            return Ruling("divide-by-zero", headline, explanation, "Do not initialize such a weight to zero.")
    if not any(kind in scene.kernel for kind in ("batch_norm", "layer_norm", "group_norm", "rms_norm")):
        return None
    eps, variance = scene.call.get("eps"), scene.tensor("running_var")
    if eps is None:
        return None
    if variance is not None and not scene.call.get("training") and (variance + eps < 0).any():
        channel = int(variance.argmin())
        explanation = (
            f"It takes the root of running_var, whose element {channel} is {number(variance.min().item())}."
        )
        advice = "Find what wrote this buffer: weight averaging, a conversion, or a checkpoint."
        return Ruling("domain", f"{scene.op} has a negative running variance", explanation, advice)
    values = scene.tensor("input")
    if values is None or not values.numel():
        return None
    largest = float(values.abs().max())
    if eps == 0 and largest**2 < torch.finfo(values.dtype).max:
        explanation = "It divides by sqrt(variance + eps). The group's elements are all equal, and eps is 0."
        return Ruling(
            "divide-by-zero", f"{scene.op} divided by a deviation of 0", explanation, "Use an eps above 0."
        )
    if largest * largest * values.numel() > torch.finfo(scene.dtype).max:
        return Ruling(
            "overflow",
            f"the variance inside {scene.op} overflowed {dtype_name(scene.dtype)}",
            f"Its input reaches {number(largest)}, and the variance sums the squares of such values.",
            "Find why its input is so large; or keep this layer in a wider dtype.",
        )
    return None


def optimizer_epsilon(scene: Scene) -> Ruling | None:
    eps = scene.call.get("eps") if scene.call.op.per_tensor else None
    if eps is None or scene.source.value != "NaN" or torch.tensor(eps, dtype=scene.dtype) != 0:
        return None
    return Ruling(
        "divide-by-zero",
        "the optimizer's update computed 0 / 0",
        f"It divides by sqrt(v) + eps. The gradient's running square v is 0, and so is eps ({eps:g}).",
        "Use a larger eps.",
    )


def singular_matrix(scene: Scene) -> Ruling | None:
    if "slogdet" not in scene.kernel:
        return None
    return Ruling(
        "divide-by-zero",
        f"{scene.op} was given a singular matrix",
        "Its determinant is 0, and log(0) is -inf.",
        "Keep the matrix away from singular, for instance by adding a small multiple of the identity.",
    )
