"""What counts as a symptom, and how it is worded.

Every entry point asks these functions, on the same events:

- A loss must be finite when it is differentiated.
- Gradients must be finite, unless a GradScaler will skip the step and its scale has not collapsed.
- Weights, optimizer state and buffers must not turn NaN or +inf. They may hold -inf, as a mask does.
- An exception counts if bad values provoked it, or if it is Python's OverflowError from a huge loss.

These rules need only values, which is all that a watcher has. The tracer also has labels, so it can clear
a value that was written on purpose (`detector.py`).
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from whynan import faults
from whynan.errors import NonFiniteError
from whynan.events.ignoring import was_ignored
from whynan.results.finding import BadValue, Symptom
from whynan.torch_internals.autograd import OVERWRITE_MESSAGE
from whynan.torch_internals.devices import is_device_assert
from whynan.values import all_finite, bad_mask, floats, worst_value

StateKind = Literal["parameter", "buffer"]
COLLAPSED_SCALE = 2.0**-6
"""Below this a GradScaler is no longer backing off. It is chasing an overflow that no scale cures."""
_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinity)\b|finite|constraint|the support|between 0 and 1|converge|singular|probabilit"
    r"|linalg|illegal value|>=? 0|negative|positive|simplex|invalid numeric",
    re.IGNORECASE,
)
_NEVER_ABOUT_VALUES = NonFiniteError, torch.OutOfMemoryError, MemoryError, StopIteration, OSError


def of_losses(losses: Iterable[Tensor], name: str = "the loss") -> Symptom | None:
    bad = next((loss for loss in losses if not all_finite([loss])), None)
    return None if bad is None else Symptom("loss", describe(name, bad))


def of_gradients(
    bad: Sequence[tuple[Tensor, Tensor]],
    name_of: Callable[[Tensor], str],
    losses: Sequence[Tensor],
    scaler: GradScaler | None,
) -> Symptom:
    """Word the symptom of `bad`, which pairs leaves with gradients that are not finite.

    With a scaler, it is only a symptom if `is_absorbed` says no.
    """
    leaf, gradient = bad[0]
    name = name_of(leaf)
    text = describe(f"the gradient of {name}" if name else "a gradient", gradient)
    if len(bad) > 1:
        text += ", and one other is bad" if len(bad) == 2 else f", and {len(bad) - 1} others are bad"
    if is_absorbed(scaler):
        return Symptom("gradient", f"{text}, which makes the GradScaler skip the step")
    if scaler is not None:
        return Symptom(
            "scale", f"the GradScaler's scale collapsed to {scaler.get_scale():.3g}, and still {text}"
        )
    if len(losses) == 1 and (loss := floats(losses[0])) is not None and all_finite([loss]):
        text += f", though the loss is finite ({loss.item():.4g})"
    return Symptom("gradient", text)


def is_absorbed(scaler: GradScaler | None) -> bool:
    """Return whether a scaler will deal with a bad gradient, by skipping the step and lowering its scale."""
    return scaler is not None and scaler.get_scale() >= COLLAPSED_SCALE


def harms_state(value: BadValue) -> bool:
    return value != BadValue.NEG_INF


def harmful_mask(tensor: Tensor) -> Tensor:
    """Return where a weight, a buffer or an input is NaN or +inf."""
    if (values := floats(tensor)) is None:
        return torch.zeros((), dtype=torch.bool)
    return bad_mask(values.data) & (values.data != -torch.inf)


def is_harmed(tensor: Tensor) -> bool:
    values = floats(tensor)
    return values is not None and not all_finite([values]) and harms_state(worst_value(values.data))


def of_state(kind: StateKind, name: str, tensor: Tensor, key: str = "") -> Symptom:
    """Word the symptom of a parameter or a buffer, or with `key` that of a parameter's optimizer state."""
    subject = f"the {kind} {name}" if name else f"a {kind}"
    return Symptom(kind, describe(f"the optimizer's {key} for {subject}" if key else subject, tensor))


def of_check(tensor: Tensor) -> Symptom:
    return Symptom("check", describe("a tensor given to whynan.check", tensor))


def of_exception(error: BaseException) -> Symptom:
    if is_overwrite(error):
        return Symptom("exception", f'the backward pass raised "{OVERWRITE_MESSAGE}"')
    text = f"{type(error).__name__.lstrip('_')} was raised"
    message = textwrap.shorten(str(error)[:200], 90, placeholder=" ...")
    return Symptom("exception", f'{text}: "{message}"' if message else text)


def may_be_provoked(error: BaseException | None) -> bool:
    """Return whether an exception is of a type that bad values can provoke."""
    if not isinstance(error, Exception) or isinstance(error, _NEVER_ABOUT_VALUES):
        return False
    return not (faults.is_from_signal(error) or was_ignored(error) or is_device_assert(error))


def is_about_values(error: BaseException | None) -> bool:
    """Return whether the message of another's exception speaks of values, as a failed validation's does."""
    return not isinstance(error, NonFiniteError) and bool(_ABOUT_VALUES.search(str(error)))


def is_overwrite(error: BaseException | None) -> bool:
    """Return whether this is autograd's error for a saved tensor that was changed in place."""
    return not isinstance(error, NonFiniteError) and OVERWRITE_MESSAGE in str(error)


def may_be_explained(error: BaseException | None) -> bool:
    """Return whether the tracer is likely to have something to say about an exception."""
    return is_overwrite(error) or is_about_values(error)


def describe(subject: str, tensor: Tensor) -> str:
    """Return a clause such as "the gradient of w is NaN in 3 of 8 elements"."""
    values = floats(tensor)
    assert values is not None
    count, total = int(bad_mask(values.data).count_nonzero()), values.numel()
    if 0 < (nans := int(values.data.isnan().count_nonzero())) < count:
        return f"{subject} is NaN in {nans:,} and infinite in {count - nans:,} of {total:,} elements"
    extent = "" if count == total else f" in {count:,} of {total:,} elements"
    return f"{subject} is {worst_value(values.data)}{extent}"


def is_torchs(optimizer: object) -> bool:
    """Return whether an optimizer is torch's own, which applies whatever gradients it is given."""
    return type(optimizer).__module__.startswith("torch.optim")
