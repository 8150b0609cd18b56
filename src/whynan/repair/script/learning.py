"""How well a run learned, judged from its history."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from whynan.reports.figures import figure
from whynan.results.history import History, Quantity

MIN_STEPS = 10
"""A shorter run says nothing about learning."""
ENDS = 5
"""So many losses at each end of a run stand for that end."""
LEAST_UPDATE = 1e-6
"""As a share of the weights. Sound training stays near 0.001."""


class Learning(NamedTuple):
    start: float
    end: float
    best: float
    """The lowest loss that it kept for a few steps."""
    standstill: str = ""
    """What shows that training has come to a stop, if anything does."""

    @classmethod
    def of(cls, history: History | None) -> Learning | None:
        """Return None for a run that is too short to tell."""
        if history is None or len(losses := _finite(history, "loss")) < MIN_STEPS:
            return None
        typical = [statistics.median(losses[at : at + ENDS]) for at in range(len(losses) - ENDS + 1)]
        return cls(losses[0], typical[-1], min(typical), _standstill(history))

    def is_behind(self, other: Learning | None) -> bool:
        """Return whether this run loses over a tenth of the other's progress, as when a rate kills units."""
        return other is not None and self.end > other.end + abs(other.start - other.end) / 10

    def stall(self, unedited: Learning | None) -> str:
        """Return why an edited run does not count as learning, or "" if it does."""
        progress = unedited.start - unedited.best if unedited else 0
        if unedited and progress > abs(unedited.start) / 2 and self.start - self.end < progress / 10:
            return f"its loss ends at {figure(self.end)}, and had reached {figure(unedited.best)} unedited"
        return self.standstill

    def __str__(self) -> str:
        return f"the loss went from {figure(self.start)} to {figure(self.end)}"


def _finite(history: History, quantity: Quantity) -> list[float]:
    series = history.whole(quantity)
    return [value for value in series.values if math.isfinite(value)] if series else []


def _standstill(history: History) -> str:
    losses, gradients = _finite(history, "loss"), _finite(history, "gradient")
    if losses[-1] <= losses[0] - abs(losses[0]) / 2:  # It has converged.
        return ""
    if len(gradients) >= ENDS and not any(gradients[-ENDS:]):
        return "its gradients are all 0"
    updates, weights = _finite(history, "update"), _finite(history, "weight")
    if updates and weights and max(updates) < LEAST_UPDATE * weights[-1]:
        return "its weights hardly move"
    return ""
