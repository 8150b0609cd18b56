"""A spike: a step whose loss or gradient leapt and stayed finite, with what was seen of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from whynan.results.finding import Samples

SpikeQuantity = Literal["loss", "gradient"]


@dataclass(frozen=True, kw_only=True)
class OutsizeValue:
    """An element of the batch that dwarfs those at the same position in the ordinary rows."""

    tensor: str
    """The expression that reaches its tensor, such as "batch[1]"."""
    position: tuple[int, ...]
    value: float
    others: float
    """The largest magnitude among those that it was compared with."""


@dataclass(frozen=True, kw_only=True)
class Spike:
    """The first step of one episode. Anything that whynan does not know is None or empty."""

    step: int
    quantity: SpikeQuantity
    """The loss if that leapt, and otherwise the gradient's norm."""
    value: float
    usual: float
    """The median of the recent ordinary steps."""
    layer: str | None = None
    """The layer whose gradient grew most. Unless it has doubled, the one whose gradient is largest."""
    layer_gradient: float | None = None
    usual_layer_gradient: float | None = None
    """That layer's norm at a recent ordinary step, if it has doubled since."""
    outsize: OutsizeValue | None = None
    samples: Samples | None = None
    """The rows that hold outsize values."""
    indices: tuple[str, ...] = ()
    """The dataset indices of all the step's samples, or of the first of a great many."""
    index_count: int = 0
    """How many there were before any were left out."""
    rank: int | None = None
    earlier_steps: int = 0
    """In a sweep, the steps of the jobs before this one. `step` does not count them."""
    was_skipped: bool = False
