"""Whether one optimizer's history ends in growth that an overflow can be put down to."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whynan.recording.growth import (
    BEYOND_ANY_TARGET,
    Growth,
    after_learning,
    find_growth,
    is_learning,
    leader,
    weight_growth,
)
from whynan.results.finding import Finding
from whynan.results.history import History, OptimizerRecord, Quantity, Series

GROWING: tuple[Quantity, ...] = ("loss", "activation", "gradient", "weight")
EXPONENTIALS = ("exp", "expm1", "exp2", "cosh", "sinh")
LARGE_UPDATE = 0.1
"""An update's size, as a share of its weights, from which it is evidence. Sound training stays near 0.001."""
LONG = 10
"""Rises that make growth a divergence even if the weights took no part."""


@dataclass(frozen=True)
class Case:
    """One optimizer's part of a history that ends in growth."""

    history: History
    index: int
    growths: list[Growth]
    onset: int
    layer: str | None

    @property
    def optimizer(self) -> OptimizerRecord:
        return self.history.optimizers[self.index]

    def points(self, quantity: Quantity, since: int = 0) -> dict[int, float]:
        series = self.history.whole(quantity, self.index)
        return {s: v for s, v in (series.points() if series else ()) if s >= since and math.isfinite(v)}

    def rate_at_onset(self) -> float | None:
        return next(iter(self.points("lr", self.onset).values()), None)

    @property
    def loss_fell(self) -> bool:
        """Whether the growth is that of a loss on its way to minus infinity."""
        losses = list(self.points("loss", self.onset).values())[-4:]
        return any(growth.series.quantity == "loss" for growth in self.growths) and max(losses, default=0) < 0

    def weight_multiples(self) -> dict[str, list[tuple[int, float]]]:
        return weight_growth(self.history.by_layer("weight", self.index), self.onset)

    def doubling(self) -> tuple[float, float]:
        """The step by which the leading layer's weights had doubled, or grown most, and their multiple."""
        points = self.weight_multiples()[self.layer] if self.layer is not None else [(math.inf, 1.0)]
        return next((point for point in points if point[1] >= 2), max(points, key=lambda point: point[1]))

    def update_shares(self, layer: str | None = None) -> dict[int, float]:
        """Each measured update of a layer, or of the whole, as a share of the weights."""
        found = {
            series.quantity: dict(series.points())
            for series in self.history.series
            if (series.optimizer, series.layer) == (self.index, layer)
        }
        weights = found.get("weight", {})
        updates = found.get("update", {}).items()
        return {s: size / weights[s] for s, size in updates if size < math.inf and weights.get(s, 0) > 0}


def examine(history: History, index: int, finding: Finding) -> Case | None:
    wholes = [series for quantity in GROWING if (series := history.whole(quantity, index)) and series.steps]
    now = history.steps if finding.step is None else finding.step
    if not wholes or max(series.steps[-1] for series in wholes) < now - 32:
        return None  # an optimizer of some earlier run
    # exp overflows at 89 (at 11 in float16), which a modest change of the weights can reach.
    exponential = finding.origin is not None and finding.origin.op.rstrip("_") in EXPONENTIALS
    in_half = finding.elements is not None and finding.elements.dtype == "float16"
    # What starts near zero may rise a thousandfold in good health.
    growths = [growth for series in wholes if (growth := find_growth(series)) and growth.peak > 1000]
    if not growths and not exponential:
        growths = _brief_growths(wholes, in_half)
    if not growths:
        return _sudden(history, index, now, in_half)
    growths = [after_learning(growth, history.whole("loss", index)) for growth in growths]
    if len(growths) > 1 and _ran_ahead(growths[1], growths[0]):
        growths[:2] = growths[1], growths[0]
    onset = growths[0].onset
    if (
        is_learning(history.whole("loss", index), onset)
        and not in_half
        and growths[0].peak < BEYOND_ANY_TARGET
    ):
        return None
    multiples = weight_growth(history.by_layer("weight", index), onset)
    if leader(multiples, 10.0 if exponential else 2.0):
        return Case(history, index, growths, onset, leader(multiples, 2.0))
    # A recurrence applies its weights many times over, so it needs far less than a doubling.
    case = Case(history, index, growths, onset, leader(multiples, 1.2))
    shares = [share for step, share in case.update_shares(case.layer).items() if step >= onset]
    if not exponential and case.layer is not None and sum(share >= LARGE_UPDATE for share in shares) >= 2:
        return case
    if not exponential and max(growth.rises for growth in growths) >= LONG:
        return Case(history, index, growths, onset, None)
    return _sudden(history, index, now, in_half)


def _sudden(history: History, index: int, now: int, in_half: bool) -> Case | None:
    """A runaway of two or three steps: the loss leapt with the weights, and the last update outdid them."""
    loss = history.whole("loss", index)
    growth = loss and find_growth(loss, least_rises=1, least_factor=5 if in_half else 100)
    if not growth or growth.steps[-1] < now - len(history.optimizers):
        return None
    multiples = weight_growth(history.by_layer("weight", index), growth.onset)
    case = Case(history, index, [growth], growth.onset, leader(multiples, 2.0))
    return case if case.layer is not None and case.update_shares().get(growth.steps[-1], 0) > 1 else None


def _brief_growths(wholes: list[Series], in_half: bool) -> list[Growth]:
    """Those that ran out of range too soon to become long."""
    if in_half:
        growths = [find_growth(series, least_factor=30) for series in wholes if series.quantity == "loss"]
        return [growth for growth in growths if growth and growth.peak > 100]
    # Unscaled data can take a loss from its start to the end of float32 in two steps.
    growths = [find_growth(series, least_rises=1) for series in wholes]
    return [growth for growth in growths if growth and growth.peak > BEYOND_ANY_TARGET]


def _ran_ahead(growth: Growth, loss: Growth) -> bool:
    """A classifier's loss can hold still for a while as its logits run away. Long before, they just learn."""
    lead = loss.onset - growth.steps[1]
    return growth.series.quantity == "activation" and 0 < lead <= max(loss.steps[-1] - loss.onset, 16)
