"""How much of a report goes on a page, so that the page stays small however large the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from whynan.reports.text import inert

T = TypeVar("T")


@dataclass
class Budget:
    """The most characters in a string, items in a list, findings, layers and chart points on a page."""

    characters: int
    items: int
    findings: int
    layers: int
    points: int
    exceeded: bool = False
    """Whether anything was left out, which the page then says."""

    def few(self, items: Sequence[T], most: int | None = None) -> Sequence[T]:
        """Return the first `most` items, by default as many as a list may have."""
        most = self.items if most is None else most
        self.exceeded |= len(items) > most
        return items[:most]

    def clip(self, text: str) -> str:
        """Return `text` cut to the budget, with its control characters escaped."""
        shown = inert(text[: self.characters + 1])
        if len(shown) <= self.characters:
            return shown
        self.exceeded = True
        return shown[: self.characters] + "\N{HORIZONTAL ELLIPSIS}"


def budgets() -> Iterator[Budget]:
    """Yield budgets from the largest down. The last fits even if every list is full and all is escaped."""
    yield Budget(characters=2000, items=60, findings=20, layers=64, points=40_000)
    yield Budget(characters=400, items=16, findings=8, layers=24, points=15_000)
    yield Budget(characters=80, items=4, findings=1, layers=6, points=4_000)
