"""Which optimizer's run diverged, if any did, and the parts of its history that explain why."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whynan.recording.divergence import (
    LEAP,
    SUSTAINED,
    WINDOW,
    Growth,
    Point,
    find_growth,
    first_doubling,
    weight_multiples,
)
from whynan.results.history import History, OptimizerRecord, Quantity, Series

MAX_IDLE_STEPS = 32
"""An optimizer that has not stepped for longer belongs to an earlier run in the same process."""


@dataclass(frozen=True)
class DivergedRun:
    """One optimizer's part of a history that ends in a divergence."""

    history: History
    index: int
    """The optimizer's index in `history.optimizers`."""
    growth: Growth

    @property
    def optimizer(self) -> OptimizerRecord:
        return self.history.optimizers[self.index]

    def points(self, quantity: Quantity, since: int = 0) -> dict[int, float]:
        """Return the whole model's finite values of `quantity` by step."""
        series = self.history.whole(quantity, self.index)
        if series is None:
            return {}
        return {step: value for step, value in series.points() if step >= since and math.isfinite(value)}

    def lr_at_onset(self) -> float | None:
        """Return the highest rate of the growth's first steps, since noise can put the onset a step early."""
        return max(list(self.points("lr", self.growth.onset).values())[:WINDOW], default=None)

    def weight_multiples(self) -> dict[str, list[Point]]:
        """Return each layer's weight norms after the onset, as multiples of its norm then."""
        return weight_multiples(_series_of(self.history, self.index), self.growth.onset)

    def update_shares(self, layer: str | None = None) -> dict[int, float]:
        """Return each measured update of a layer, or of the whole model, as a share of its weights."""
        own = [series for series in _series_of(self.history, self.index) if series.layer == layer]
        found = {series.quantity: dict(series.points()) for series in own}
        weights = found.get("weight", {})
        updates = found.get("update", {}).items()
        return {s: size / weights[s] for s, size in updates if size < math.inf and weights.get(s, 0) > 0}


def find_diverged_run(history: History, now: int) -> DivergedRun | None:
    """Return the run that had diverged when a failure came at step `now`, the history's last.

    A failure is evidence too, so this asks for less than the warning does: either sustained growth, or
    a single leap in which the weights took part. The latter covers runs that overflow within three steps.
    """
    runs = []
    for index in range(len(history.optimizers)):
        series = _series_of(history, index)
        if not any(each.steps and each.steps[-1] >= now - MAX_IDLE_STEPS for each in series):
            continue
        growth = find_growth(*series, min_score=LEAP)
        if growth and (growth.score >= SUSTAINED or growth.layer is not None):
            runs.append(DivergedRun(history, index, growth))
    return min(runs, key=_blame_order, default=None)


def _series_of(history: History, index: int) -> list[Series]:
    return [series for series in history.series if series.optimizer == index]


def _blame_order(run: DivergedRun) -> tuple[bool, bool, float, int]:
    """Sort key for networks that train against each other, where one that diverges takes the other along.

    First comes one whose weights grew, then one that misses `zero_grad`, then the first to double.
    """
    layer = run.growth.layer
    doubled = math.inf if layer is None else first_doubling(run.weight_multiples()[layer])[0]
    return layer is None, not run.optimizer.never_reset, doubled, run.growth.onset
