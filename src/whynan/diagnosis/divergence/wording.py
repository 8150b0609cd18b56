"""Growth in words."""

from __future__ import annotations

from whynan.recording.growth import Growth
from whynan.reports.figures import figure
from whynan.reports.paths import short_path
from whynan.results.finding import Place


def climb(growth: Growth, subject: str | None = None, unit: str = "step") -> str:
    signed = dict(growth.series.points())
    first, last = (f"{figure(signed[step])} at {unit} {step}" for step in (growth.onset, growth.steps[-1]))
    return f"{subject or growth.series.name} went from {first} to {last}"


def times(factor: float) -> str:
    return f"{figure(factor)} times" if factor >= 1.1 else f"{100 * (factor - 1):.2g}%"


def at(place: Place | None) -> str:
    return f" ({short_path(place.file)}:{place.line})" if place else ""
