"""The history of one run or two as line charts on a log scale, with coordinates from 0 to SIZE."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from whynan.reports.figures import figure
from whynan.reports.html.budget import Budget
from whynan.results.history import MAX_OPTIMIZERS, History, Quantity, Series

SIZE = 1000
MAX_TICKS = 6
TITLES: dict[Quantity, tuple[str, str]] = {
    "loss": ("Loss", ""),
    "gradient": ("Gradients", "2-norm"),
    "activation": ("Activations", "largest magnitude"),
    "weight": ("Weights", "2-norm"),
    "update": ("Updates", "2-norm"),
    "input": ("Inputs", "largest magnitude"),
    "lr": ("Learning rate", ""),
}
Point = tuple[int, float]


@dataclass(frozen=True)
class Event:
    """A step to mark in every chart."""

    kind: str
    label: str
    step: int


@dataclass(frozen=True)
class Curve:
    series: Series
    run: int
    outline: str
    """An SVG path. It has a gap wherever the value is 0 or not finite."""
    broken_at: int | None
    """The x coordinate of the first value that is not finite."""

    @property
    def summary(self) -> list[str]:
        """The first, largest and last values."""
        values = self.series.values
        largest = max(values, key=lambda value: abs(value) if math.isfinite(value) else -1)
        return [figure(value) for value in (values[0], largest, values[-1])]


@dataclass(frozen=True)
class Chart:
    title: str
    measure: str
    levels: list[tuple[float, str]]
    """Each grid line's position from the top, and its label. Empty where a log scale can show nothing."""
    curves: list[Curve]


@dataclass(frozen=True)
class Board:
    """All the charts of a page, which share one axis of steps."""

    groups: list[tuple[str, list[Chart]]]
    """The charts of each optimizer, under its name."""
    layers: dict[str, int]
    focus: str | None
    ticks: list[tuple[float, str]]
    events: list[tuple[float, Event]]

    @property
    def broken(self) -> bool:
        curves = (curve for _, charts in self.groups for chart in charts for curve in chart.curves)
        return any(curve.broken_at is not None for curve in curves)


def board(
    runs: Sequence[History], events: Sequence[Event], focus: str | None, budget: Budget
) -> Board | None:
    """Return the charts of `runs` with the layer `focus` highlighted, or None if there is nothing to draw."""
    chosen = _series_to_draw(runs, focus, budget)
    if all(len(series.steps) < 2 for _, series in chosen):
        return None
    steps = [step for _, series in chosen for step in (min(series.steps), max(series.steps))]
    steps += [event.step for event in events]
    x_scale = _Scale(min(steps), max(*steps, min(steps) + 1))
    most_points = budget.points // len(chosen)
    groups = []
    for optimizer in sorted({series.optimizer for _, series in chosen}):
        charts = []
        for quantity in TITLES:
            members = [(run, s) for run, s in chosen if (s.optimizer, s.quantity) == (optimizer, quantity)]
            if members:
                charts.append(_chart(quantity, members, x_scale, most_points))
        kinds = [record.kind for run in runs for record in run.optimizers[optimizer : optimizer + 1]]
        groups.append((f"Optimizer {optimizer + 1}" + (f": {kinds[0]}" if kinds else ""), charts))
    layers = dict.fromkeys(series.layer for _, series in chosen if series.layer is not None)
    return Board(
        groups=groups,
        layers={layer: index for index, layer in enumerate(layers)},
        focus=focus if focus in layers else None,
        ticks=[(x_scale.place(step), _step_label(step)) for step in _round_numbers(x_scale)],
        events=[(x_scale.place(event.step), event) for event in events],
    )


def _series_to_draw(runs: Sequence[History], focus: str | None, budget: Budget) -> list[tuple[int, Series]]:
    """Return the series that the budget has room for, each with the index of its run."""
    every = {
        (run, series.optimizer, series.quantity, series.layer): (run, series)
        for run, history in enumerate(runs)
        for series in history.series
        if series.steps
    }.values()
    chosen = []
    for optimizer in budget.few(sorted({series.optimizer for _, series in every}), MAX_OPTIMIZERS):
        own = [(run, series) for run, series in every if series.optimizer == optimizer]
        layers = list(dict.fromkeys(series.layer for _, series in own if series.layer is not None))
        kept = {None, focus, *budget.few(layers, budget.layers)}
        chosen += [(run, series) for run, series in own if series.layer in kept]
    return chosen


@dataclass(frozen=True)
class _Scale:
    low: int
    high: int

    def place(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * SIZE


def _chart(quantity: Quantity, members: list[tuple[int, Series]], x_scale: _Scale, most_points: int) -> Chart:
    title, measure = TITLES[quantity]
    values = [value for _, series in members for value in series.values if _drawable(value)]
    if any(value < 0 for value in values):
        measure = "magnitude; some values are negative"
    exponents = [math.log10(abs(value)) for value in values]
    low = math.floor(min(exponents, default=0))
    y_scale = _Scale(low, max(math.ceil(max(exponents, default=0)), low + 1))
    levels = [(SIZE - y_scale.place(power), _power_label(power)) for power in _round_numbers(y_scale)]
    # The whole model's curve comes last, to lie on top.
    members = sorted(members, key=lambda member: member[1].layer is None)
    curves = [_curve(series, run, x_scale, y_scale, most_points) for run, series in members]
    return Chart(title, measure, levels if values else [], curves)


def _curve(series: Series, run: int, x_scale: _Scale, y_scale: _Scale, most_points: int) -> Curve:
    strokes = []
    for drawable, points in itertools.groupby(_thin(series, most_points), lambda point: _drawable(point[1])):
        if drawable:
            places = (
                f"{x_scale.place(s):.0f} {SIZE - y_scale.place(math.log10(abs(v))):.0f}" for s, v in points
            )
            strokes.append(f"M{' '.join(places)}h0")  # h0 makes a lone point a dot
    broken = next((step for step, value in series.points() if not math.isfinite(value)), None)
    return Curve(series, run, "".join(strokes), None if broken is None else round(x_scale.place(broken)))


def _thin(series: Series, most: int) -> Iterable[Point]:
    """Return about `most` points. Both ends stay, and the extremes of each stretch, so no spike is lost."""
    points = list(series.points())
    if len(points) <= most:
        return points
    stride = math.ceil(len(points) / max(1, most // 2))
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stride):
        stretch = [i for i in range(start, min(start + stride, len(points))) if _drawable(points[i][1])]
        stretch.sort(key=lambda index: abs(points[index][1]))
        kept.update(stretch[:1] + stretch[-1:] or [start])
    return [points[index] for index in sorted(kept)]


def _drawable(value: float) -> bool:
    return math.isfinite(value) and value != 0


def _round_numbers(scale: _Scale) -> range:
    """Return at most MAX_TICKS ticks, spaced by 1, 2 or 5 times a power of ten."""
    strides = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    stride = next(each for each in strides if scale.high - scale.low < each * MAX_TICKS)
    return range(-(-scale.low // stride) * stride, scale.high + 1, stride)


def _power_label(power: int) -> str:
    return f"{10.0**power:g}" if abs(power) <= 3 else f"1e{power}"


def _step_label(step: int) -> str:
    for size, suffix in ((10**6, "M"), (10**3, "k")):
        if step >= 10 * size and step % size == 0:
            return f"{step // size}{suffix}"
    return str(step)
