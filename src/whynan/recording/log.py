"""A table of magnitudes by step that never grows past a fixed size."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from whynan.results.history import MAX_POINTS, Quantity, Series

Key = tuple[Quantity, str | None]
"""A quantity, and a layer or None for the whole model."""


@dataclass(slots=True)
class Row:
    """The magnitudes recorded in one step."""

    count: int
    """How many steps its own optimizer had taken."""
    step: int
    values: dict[Key, float]


class Log:
    """One optimizer's rows, at most MAX_POINTS of them."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def append(self, row: Row) -> None:
        if len(self.rows) == MAX_POINTS:
            self._thin(row.count)
        self.rows.append(row)

    def _thin(self, now: int) -> None:
        """Drop a quarter of the rows, so that the gaps widen with the distance from either end of the run.

        Rows whose count is a multiple of a high power of two stay longest, so two runs keep the same steps.
        """

        def worth(row: Row) -> float:
            distance = min(now - row.count, 8 * row.count)
            power_of_two = row.count & -row.count  # the largest that divides the count
            return power_of_two / distance if distance else math.inf

        kept = sorted(self.rows, key=worth)[MAX_POINTS // 4 :]
        self.rows = sorted(kept, key=lambda row: row.count)

    def series(self, optimizer: int, only: Collection[Key] | None = None) -> dict[Key, Series]:
        """Return the columns. Another thread may be adding to the rows meanwhile."""
        columns: dict[Key, dict[int, float]] = defaultdict(dict)
        for row in self.rows:
            keys = list(row.values) if only is None else row.values.keys() & only
            for key in keys:
                columns[key][row.step] = row.values[key]
        return {
            (quantity, layer): Series(
                quantity=quantity,
                layer=layer,
                optimizer=optimizer,
                steps=tuple(column),
                values=tuple(float(f"{value:.6g}") for value in column.values()),
            )
            for (quantity, layer), column in columns.items()
        }
