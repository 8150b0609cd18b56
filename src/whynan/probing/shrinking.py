"""Making a failing input as much like the example as it can be, and its numbers round."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from whynan.probing.describing import has_related_parts, is_easily_told
from whynan.probing.meters import OutOfTime
from whynan.probing.space import InputSpace, Point, SearchedTensor

MAX_CALLS = 600
MAX_ROUNDED = 16
"""If more values than this differ from the example, they are only rounded together."""


class Shrinker:
    def __init__(self, space: InputSpace, point: Point, fails: Callable[[Point], bool]) -> None:
        self._space, self._point, self._fails, self._calls = space, point, fails, 0
        self._clearest: Point | None = point if is_easily_told(space, point) else None

    def run(self) -> Point:
        """Return the smallest point that is easily told. "All 0" says more than "33 of 36 elements are 0"."""
        with contextlib.suppress(OutOfTime):
            self._restore()
            self._point = self._best
            if not self._needs_its_relation():  # Rounding would hide that rows are equal.
                self._round()
                self._restore()
        return self._best

    def _needs_its_relation(self) -> bool:
        """Return whether two parts are equal or the like, and the call passes if they are a bit apart."""
        if not has_related_parts(self._space, self._point):
            return False
        shares = 0.05 + 0.1 * np.cos(np.arange(len(self._point))) ** 2
        before, self._clearest = self._point, None
        self._accepts(self._changed, before + shares * (self._space.example - before))
        return self._point is before

    @property
    def _best(self) -> Point:
        return self._point if self._clearest is None else self._clearest

    @property
    def _changed(self) -> Any:
        return self._point != self._space.example

    def _accepts(self, where: Any, values: Any) -> bool:
        """Write `values` where a mask says, if the call then still fails."""
        point = self._space.snapped(np.where(where, values, self._point))
        if np.array_equal(point, self._point):
            return True
        self._calls += 1
        if is_accepted := self._calls <= MAX_CALLS and self._fails(point):
            self._point = point
            self._clearest = point if is_easily_told(self._space, point) else self._clearest
        return is_accepted

    def _restore(self) -> None:
        """Put back the example's values: whole inputs, then slices along each dimension, then elements."""
        for each in self._space.searched[::-1]:
            self._restore_block(each, ...)
        for each in self._space.searched:
            for dim, size in enumerate(each.shape):
                self._restore_halves(each, dim, 0, size)
        for each in self._space.searched:
            positions = np.flatnonzero(self._changed[each.start : each.stop]) + each.start
            self._restore_elements(positions)

    def _restore_block(self, tensor: SearchedTensor, index: Any) -> bool:
        where = np.zeros(len(self._point), bool)
        tensor.part(where)[index] = True
        return self._accepts(where, self._space.example)

    def _restore_halves(self, tensor: SearchedTensor, dim: int, start: int, stop: int) -> None:
        """Later rows go first, so that a report names the earliest that fail."""
        middle = (start + stop) // 2
        for first, past in ((middle, stop), (start, middle)) if stop - start > 1 else ():
            is_restored = self._restore_block(tensor, (*[slice(None)] * dim, slice(first, past)))
            if not is_restored and self._calls < MAX_CALLS:
                self._restore_halves(tensor, dim, first, past)

    def _restore_elements(self, positions: Any) -> None:
        for half in np.array_split(positions, 2)[::-1] if len(positions) > 1 else ():
            where = np.zeros(len(self._point), bool)
            where[half] = True
            if not self._accepts(where, self._space.example) and self._calls < MAX_CALLS:
                self._restore_elements(half)

    def _round(self) -> None:
        """Round the changed values together. Then move each toward the example, and its equals with it."""
        any(self._accepts(self._changed, significant(self._point, digits)) for digits in range(1, 7))
        for each in self._space.searched:
            values = np.unique(
                each.part(self._point)[each.part(self._point) != each.part(self._space.example)]
            )
            for value in values if each.is_float and len(values) <= MAX_ROUNDED else ():
                where = self._changed & (self._point == value)
                where[: each.start] = where[each.stop :] = False
                home = float(self._space.example[where].mean())
                any(self._accepts(where, simpler) for simpler in _simpler_than(float(value), home))


def significant(values: Any, digits: int) -> Any:
    """Round to so many significant digits."""
    with np.errstate(all="ignore"):
        unit = 10.0 ** (np.floor(np.log10(abs(values))) + 1 - digits)
        return np.nan_to_num(np.round(values / unit) * unit)


def _simpler_than(value: float, home: float) -> Iterator[float]:
    """Yield round numbers from `home` toward `value`, and then `value` to ever more digits."""
    between = np.linspace(home, value, 11)[1:]
    yield from dict.fromkeys(
        itertools.chain(
            significant(between, 1), [0.0] * (abs(value) < abs(home) / 10), significant(between, 2)
        )
    )
    yield from (significant(value, digits) for digits in range(3, 7))
