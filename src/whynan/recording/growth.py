"""Telling sustained growth from noise and from spikes, and extrapolating it."""

from __future__ import annotations

import dataclasses
import math
import statistics
from dataclasses import dataclass

from whynan.results.history import Series

MIN_FACTOR = 1000.0
MIN_RISES = 3
"""Growth is a rise by MIN_FACTOR in at least so many stages. An outlier gets there in one."""
RISE = 1.5
BEYOND_ANY_TARGET = 1e15
"""No sound model needs such a magnitude, however well its loss is doing."""


@dataclass(frozen=True)
class Growth:
    """The part of a series from its last usual value to its highest, as positive finite magnitudes."""

    series: Series
    steps: tuple[int, ...]
    values: tuple[float, ...]
    rises: int

    @property
    def onset(self) -> int:
        return self.steps[0]

    @property
    def peak(self) -> float:
        return self.values[-1]

    @property
    def rate(self) -> float:
        """The factor per step."""
        return math.exp(min(self._slope(0, -1), 700))

    def _slope(self, first: int, last: int) -> float:
        climbed = math.log(self.values[last]) - math.log(self.values[first])
        return climbed / max(self.steps[last] - self.steps[first], 1)

    def steps_until(self, limit: float) -> int:
        """When it reaches `limit`: at its recent rate, or sooner if each step's factor outdoes the last."""
        left = math.log(limit) - math.log(self.peak)
        slope = max(self._slope(len(self.steps) // 2 - 1, -1), self._slope(0, -1), 1e-9)
        early, middle, late = self._slope(-4, -3), self._slope(-3, -2), self._slope(-2, -1)
        if left > 0 and late > 3 and late > 1.4 * middle and middle > early > 0:
            # Weights that multiply one another make the exponent itself grow geometrically.
            speedup = min(late / middle, 3.0)
            return math.ceil(math.log1p(left * (speedup - 1) / (late * speedup)) / math.log(speedup))
        return max(math.ceil(left / slope), 1)


def find_growth(
    series: Series, least_rises: int = MIN_RISES, least_factor: float = MIN_FACTOR
) -> Growth | None:
    """The growth that `series` ends in. One that it has come back from does not count."""
    points = [(step, abs(value)) for step, value in series.points() if 0 < abs(value) < math.inf]
    if len(points) <= least_rises:
        return None
    values = [value for _, value in points]
    start, usual = _last_usual(values)
    end = max(range(start, len(values)), key=values.__getitem__)
    rises, mark = 0, max(usual, values[start])
    for value in values[start : end + 1]:
        if value > RISE * mark:
            rises, mark = rises + 1, value
    halfway = math.sqrt(values[end]) * math.sqrt(usual)
    if rises < least_rises or values[end] < least_factor * usual or max(values[-3:]) < halfway:
        return None
    steps = tuple(step for step, _ in points[start : end + 1])
    return Growth(series, steps, tuple(values[start : end + 1]), rises)


def _last_usual(values: list[float]) -> tuple[int, float]:
    """The index from which `values` stay above their earlier level, and that level."""
    index = len(values) - 1
    while True:
        usual = statistics.median_low(values[: max(index, 1)])
        # A diverging loss often oscillates, so a single low value is no return to the usual.
        earlier = next(
            (i for i in range(index, -1, -1) if max(values[max(i - 2, 0) : i + 1]) <= 2 * usual), 0
        )
        if earlier == index:
            break
        index = earlier
    while index > 0 and values[index - 1] * 1.1 < values[index]:
        index -= 1
    while index + 1 < len(values) and values[index + 1] <= max(values[index], usual):
        index += 1
    return index, usual


def is_learning(loss: Series | None, since: int) -> bool:
    """Whether the loss is no larger than at step `since`. Activations may then grow to fit large targets."""
    values = [abs(value) for step, value in (loss.points() if loss else ()) if step >= since]
    return len(values) >= 2 and values[-1] <= max(values[:3])


def after_learning(growth: Growth, loss: Series | None) -> Growth:
    """`growth` without a long first stretch in which the loss did well: activations grow in health too."""
    losses = [(step, abs(value)) for step, value in (loss.points() if loss else ()) if step >= growth.onset]
    level = max((value for _, value in losses[:3]), default=0)
    worse = next((step for step, value in losses if value > 10 * level), growth.onset)
    calm = max((step for step, value in losses if step < worse and value <= level), default=growth.onset)
    first = sum(step <= calm for step in growth.steps) - 1
    if calm - growth.onset <= 64 or len(growth.steps) - first <= MIN_RISES:
        return growth
    return dataclasses.replace(growth, steps=growth.steps[first:], values=growth.values[first:])


def weight_growth(weights: list[Series], since: int) -> dict[str, list[tuple[int, float]]]:
    """Each layer's weight norm from step `since` on, as a multiple of what it was then."""
    multiples = {}
    for series in weights:
        points = [(step, value) for step, value in series.points() if 0 < value < math.inf]
        if points:
            base = next((value for step, value in reversed(points) if step <= since), points[0][1])
            multiples[series.layer or ""] = [(step, value / base) for step, value in points if step > since]
    return {layer: points for layer, points in multiples.items() if points}


def leader(multiples: dict[str, list[tuple[int, float]]], factor: float) -> str | None:
    """The layer whose weights were first to grow by `factor`; of several, the one that had grown most."""
    arrivals = [
        (step, -multiple, layer)
        for layer, points in multiples.items()
        for step, multiple in points
        if multiple >= factor
    ]
    return min(arrivals)[2] if arrivals else None
