"""Notes for an overflow that ended no long growth, and in which training may still have a part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from whynan.diagnosis.divergence.reasons import LEAP
from whynan.diagnosis.divergence.wording import times
from whynan.recording.growth import leader, weight_growth
from whynan.reports.figures import figure
from whynan.results.history import History, spoken


def hint(history: History, now: int) -> str | None:
    return next(itertools.chain(_leaps(history, now), _large_updates(history, now), _drifts(history)), None)


def _leaps(history: History, now: int) -> Iterator[str]:
    for series in history.series:
        points = [(step, value) for step, value in series.points() if step < now and math.isfinite(value)]
        if series.quantity != "loss" or len(points) < 2 or points[-1][0] < now - len(history.optimizers):
            continue
        for (_, before), (step, after) in itertools.pairwise(points[-3:]):
            if min(abs(after), abs(points[-1][1])) > LEAP * max(abs(before), 1):
                yield (
                    f"The loss had leapt from {figure(before)} to {figure(after)} at step {step}. "
                    "The trouble began there or before: look at that step's batch, and at the learning rate."
                )


def _large_updates(history: History, now: int) -> Iterator[str]:
    """One outsize update can wreck the weights within a step or two, too few to call it growth."""
    for index in range(len(history.optimizers)):
        updates, weights = history.whole("update", index), history.whole("weight", index)
        sizes = dict(weights.points()) if weights else {}
        for step, size in updates.points() if updates else ():
            if step >= now - 3 and 0 < sizes.get(step, 0) < size < math.inf:
                yield (
                    f"The update of step {step} was {times(size / sizes[step])} as large as the weights, "
                    "so the learning rate may be too high for the scale of the data."
                )


def _drifts(history: History) -> Iterator[str]:
    """Growth that levelled off, but left too little room."""
    for index in range(len(history.optimizers)):
        series = history.whole("activation", index)
        points = list(series.points()) if series else []
        if len(points) < 2:
            continue
        (first, usual), (last, recent) = points[0], max(points[-3:], key=lambda point: point[1])
        layer = leader(weight_growth(history.by_layer("weight", index), first), 2.0)
        if layer is not None and recent > LEAP * max(usual, 1):
            yield (
                f"Training took the largest activation from {figure(usual)} at step {first} to "
                f"{figure(recent)} at step {last}, and the weights of {spoken(layer)} grew first. "
                "A lower learning rate or more weight decay may keep it in range."
            )
