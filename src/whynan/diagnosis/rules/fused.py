"""Kernels that do many steps at once, where the operands have to tell which step failed."""

from __future__ import annotations

import itertools

import torch

from whynan.diagnosis.failing_op import Diagnosis, FailingOp
from whynan.diagnosis.wording import dtype_name, number
from whynan.results.finding import BadValue
from whynan.values import first_index


def ctc_lengths(failing: FailingOp) -> Diagnosis | None:
    if "ctc_loss" not in failing.kernel or failing.recorded is None or failing.call.site.node is not None:
        return None
    sample = failing.index[0]
    frames, lengths = (
        torch.as_tensor(failing.recorded.get(n)).tolist() for n in ("input_lengths", "target_lengths")
    )
    targets, length = failing.recorded.get("targets"), lengths[sample]
    labels = (targets[sample] if targets.dim() == 2 else targets[sum(lengths[:sample]) :])[:length].tolist()
    repeats = sum(left == right for left, right in itertools.pairwise(labels))
    if frames[sample] >= length + repeats:
        return None
    blanks = f", and {repeats} more for blanks between repeated labels" if repeats else ""
    return Diagnosis(
        "infeasible",
        f"{failing.op} has a target that is too long for its input",
        f"Sample {sample} has {frames[sample]} frames, but its target needs {length}{blanks}. "
        "No alignment exists, so its probability is 0 and its loss is infinite.",
        "Filter out such samples or downsample the input less. zero_infinity=True makes their loss 0.",
    )


def normalization(failing: FailingOp) -> Diagnosis | None:
    if "weight_norm" in failing.kernel and (direction := failing.tensor("v")) is not None:
        rows = (
            direction.movedim(failing.call.get("dim"), 0).flatten(1)
            if direction.dim() > 1
            else direction[:, None]
        )
        if (zero := (rows == 0).all(1)).any():
            explanation = f"It computes g * v / |v|, and slice {first_index(zero)[0]} of v is all zeros."
            headline = "weight normalization divided by a norm of 0"
            return Diagnosis(
                "divide-by-zero", headline, explanation, "Do not initialize such a weight to zero."
            )
    if not any(kind in failing.kernel for kind in ("batch_norm", "layer_norm", "group_norm", "rms_norm")):
        return None
    eps, variance = failing.call.get("eps"), failing.tensor("running_var")
    if eps is None:
        return None
    if variance is not None and not failing.call.get("training") and (variance + eps < 0).any():
        channel = int(variance.argmin())
        explanation = (
            f"It takes the root of running_var, whose element {channel} is {number(variance.min().item())}."
        )
        advice = "Find what wrote this buffer: weight averaging, a conversion, or a checkpoint."
        return Diagnosis("domain", f"{failing.op} has a negative running variance", explanation, advice)
    values = failing.tensor("input")
    if values is None or not values.numel():
        return None
    largest = float(values.abs().max())
    if eps == 0 and largest**2 < torch.finfo(values.dtype).max:
        explanation = "It divides by sqrt(variance + eps). The group's elements are all equal, and eps is 0."
        return Diagnosis(
            "divide-by-zero", f"{failing.op} divided by a deviation of 0", explanation, "Use an eps above 0."
        )
    if largest * largest * values.numel() > torch.finfo(failing.dtype).max:
        return Diagnosis(
            "overflow",
            f"the variance inside {failing.op} overflowed {dtype_name(failing.dtype)}",
            f"Its input reaches {number(largest)}, and the variance sums the squares of such values.",
            "Find why its input is so large; or keep this layer in a wider dtype.",
        )
    return None


def optimizer_epsilon(failing: FailingOp) -> Diagnosis | None:
    eps = failing.call.get("eps") if failing.call.op.per_tensor else None
    if eps is None or failing.origin.value != BadValue.NAN or torch.tensor(eps, dtype=failing.dtype) != 0:
        return None
    return Diagnosis(
        "divide-by-zero",
        "the optimizer's update computed 0 / 0",
        f"It divides by sqrt(v) + eps. The gradient's running square v is 0, and so is eps ({eps:g}).",
        "Use a larger eps.",
    )


def singular_matrix(failing: FailingOp) -> Diagnosis | None:
    if "slogdet" not in failing.kernel:
        return None
    return Diagnosis(
        "divide-by-zero",
        f"{failing.op} was given a singular matrix",
        "Its determinant is 0, and log(0) is -inf.",
        "Keep the matrix away from singular, for instance by adding a small multiple of the identity.",
    )
