"""What a check that tripped did see, exactly and in words."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from whynan.results.finding import Symptom
from whynan.tracing.hooks.optimizers import COLLAPSED_SCALE
from whynan.watching.checks import is_bad, kind_of_bad
from whynan.watching.parts import Parts

MAX_NAMES = 3


def of_step(
    parts: Parts, losses: Sequence[Tensor], parameters: Sequence[Tensor], scaler: GradScaler | None
) -> Symptom | None:
    """None where all is finite after all, or where the scaler is there to deal with the overflow."""
    gradients = {id(p): p.grad for p in parameters if p.grad is not None}
    bad = {key: gradient for key, gradient in gradients.items() if is_bad(gradient)}
    names = [name for name, weight in parts.weights().items() if id(weight) in bad]
    if bad_losses := [loss for loss in losses if is_bad(loss)]:
        return Symptom("loss", f"the loss is {kind_of_bad(bad_losses)}")
    if bad:
        which = (
            "every gradient" if len(bad) == len(gradients) else f"{len(bad)} of {len(gradients)} gradients"
        )
        text = f"{kind_of_bad(bad.values())} is in {which} ({listing(names)})"
        if len(bad) == 1:
            text = f"the gradient of {names[0]} holds {kind_of_bad(bad.values())}"
        if scaler is None:
            return Symptom("gradient", text)
        if (scale := scaler.get_scale()) < COLLAPSED_SCALE:
            return Symptom("scale", f"the loss scale has collapsed to {scale:.3g} and still {text}")
    spoiled = {id(statistic): statistic for statistic in parts.statistics() if is_bad(statistic)}
    if spoiled:
        names = [name for name, buffer in parts.buffers().items() if id(buffer) in spoiled]
        return Symptom(
            "buffer", f"{kind_of_bad(spoiled.values())} is in the running statistics ({listing(names)})"
        )
    return None


def of_weights(parts: Parts, names: Sequence[str]) -> Symptom:
    weights = parts.weights()
    return Symptom(
        "parameter", f"the loop ended with {kind_of_bad(weights[name] for name in names)} in the weights"
    )


def of_exception(error: Exception) -> Symptom:
    return Symptom("exception", f"the step raised {type(error).__name__}")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more
