"""Autograd's "modified by an inplace operation": the line that wrote, and the line that saved."""

from __future__ import annotations

from whynan.diagnosis.wording import is_optimizer_step, op_name, origin_at, related_at
from whynan.results.finding import Finding, Fix
from whynan.symptoms.traced import Overwrite


def explain_overwrite(overwrite: Overwrite) -> Finding:
    saved, written = overwrite.saved_by, overwrite.written_by
    tensor = overwrite.name or "a tensor"
    saver = op_name(saved) if saved else "an earlier op"
    by_optimizer = written is not None and is_optimizer_step(written)
    if written is None:
        headline = f"{tensor}, which {saver} needs for its gradient, was overwritten unseen"
    else:
        writer = "the optimizer step" if by_optimizer else "an in-place write"
        headline = f"{writer} changed {tensor}, which {saver} needs for its gradient"
    if by_optimizer:
        advice = "Run the forward pass that this backward pass needs after this step, and not before it."
    else:
        advice = "Make a new tensor here (x = x + y, masked_fill, inplace=False), or clone it first."
    return Finding(
        headline=headline,
        cause="inplace",
        phase="optimizer" if by_optimizer else "forward",
        step=written.step if written else None,
        origin=origin_at(written) if written else None,
        explanation="Autograd keeps a reference to the tensors that a derivative needs, not a copy. "
        "Any later write makes it refuse them, even a write that changes no value.",
        related=related_at(saved, "saved-it") if saved else (),
        fix=Fix(advice),
    )
