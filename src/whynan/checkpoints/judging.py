"""Deciding whether a tensor's values are a flaw, or were put there on purpose."""

from __future__ import annotations

import torch

from whynan.checkpoints import conventions
from whynan.checkpoints.stored import StoredTensor
from whynan.results.checkpoints import Flaw, Part, Tally

NEAR_LIMIT = 1 / 4
"""A magnitude above this share of its dtype's largest value is flagged."""
MASKED_SHARE = 1 / 4
"""A triangular mask hides at least this share of its elements."""


def flaw_of(name: str, part: Part, tensor: StoredTensor, tally: Tally) -> Flaw | None:
    last = conventions.leaf(name)
    is_variance = last == "running_var" or (part is Part.OPTIMIZER and last in conventions.SQUARED_STATE)
    if tally.bad:
        return Flaw.NON_FINITE
    if is_variance and tally.negative and not tensor.dtype.is_complex:
        return Flaw.NEGATIVE_VARIANCE
    # A float8 tensor is scaled to fill its range.
    if tensor.dtype.itemsize > 1 and tally.magnitude > NEAR_LIMIT * torch.finfo(tensor.dtype).max:
        return Flaw.NEAR_LIMIT
    return None


def is_deliberate(name: str, tensor: StoredTensor, tally: Tally, is_trained: bool | None) -> bool:
    """Return True if a model's flawed tensor looks like a mask, or like the start of a running extreme.

    `is_trained` is None where the checkpoint does not show whether it is a parameter.
    """
    last = conventions.leaf(name)
    words = conventions.words(last)
    # Attention masks are often called bias, but a layer's own bias has one dimension.
    is_weight = "weight" in words or ("bias" in words and len(tensor.shape) < 2)
    if tally.nan or is_trained or last in conventions.RUNNING_STATISTICS:
        return False
    if "mask" in words:
        return True
    if is_weight:
        return False
    if tally.bad == tally.size:
        starts_high = tally.inf == tally.size and bool(words & conventions.STARTS_AT_INF)
        return starts_high or (
            tally.minus_inf == tally.size and bool(words & conventions.STARTS_AT_MINUS_INF)
        )
    if not tally.bad:  # A mask may use the dtype's lowest value in place of -inf.
        return tally.lowest == torch.finfo(tensor.dtype).min and tally.highest in (0, 1)
    return not tally.inf and (
        is_trained is False
        or tally.lowest == tally.highest
        or tally.minus_inf >= MASKED_SHARE * tally.size
        or bool(words & conventions.MASK_WORDS)
    )
