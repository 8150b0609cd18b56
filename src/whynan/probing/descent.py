"""Bringing a risky op's operand to where the op fails.

The distance is known to be 0 at the goal, so Newton's method gives the length of a step. That is exact for a
simple root, and a line search corrects it for a double root, an exponential tail or a coarse dtype. Each step
is followed by one along the last two together (parallel tangents), which stops the zigzag in a narrow valley.
Where there is no gradient, as for labels and masks, it makes random changes, and extends each to
where it would reach 0 if it were linear.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from whynan import faults
from whynan.probing.bounds import as_reals
from whynan.probing.calling import Attempt
from whynan.probing.meters import HazardKey, HazardMeter
from whynan.probing.sampling import PointSampler
from whynan.probing.space import InputSpace, Point
from whynan.torch_internals.autograd import like_the_output

MAX_CALLS = 400
MAX_RESIZES = 10
RANDOM_TRIES = 16
PATIENCE = 3
"""A descent ends after so many steps in a row that gain less than `PROGRESS` of the distance."""
PROGRESS = 0.01


class Measurement(NamedTuple):
    point: Point
    attempt: Attempt
    meter: HazardMeter
    distances: Point


class Descent:
    def __init__(
        self,
        space: InputSpace,
        sampler: PointSampler,
        key: HazardKey,
        measure: Callable[[Point], Measurement],
    ) -> None:
        self._space, self._sampler, self._key, self._measure = space, sampler, key, measure
        self._calls = self._count = 0
        self._pursued: NDArray[np.intp] = np.empty(0, np.intp)

    def scout(self, start: Point) -> None:
        """Take one step for any one element. A start that is far off may yet be the one that leads there."""
        now = self._measure(start)
        has_one = self._choose(now, lambda order: self._sampler.random.choice(order, 1))
        if has_one and (step := self._newton_step(now)) is not None:
            self._measure(now.point + step)

    def run(self, start: Point, ranks: slice, is_done: Callable[[], bool]) -> None:
        """Bring down the mean distance of some elements, chosen by their rank from the nearest."""
        now = self._measure(start)
        if not self._choose(now, lambda order: order[ranks] if len(order[ranks]) else order[-1:]):
            return
        earlier, idle = None, 0
        while self._calls < MAX_CALLS and idle < PATIENCE and self._distance(now) > 0 and not is_done():
            step = self._newton_step(now)
            best = now if step is None else self._along(now, step)
            if earlier is not None and best is not now:
                best = self._along(best, (best.point - earlier) / 2, resizes=1)
            if self._distance(best) > (1 - PROGRESS) * self._distance(now) and (best is now or idle):
                best = self._by_chance(best, step)
            idle = idle + 1 if self._distance(best) > (1 - PROGRESS) * self._distance(now) else 0
            idle += best is now
            earlier, now = now.point, best

    def _choose(self, at: Measurement, pick: Callable[[Any], Any]) -> bool:
        """Pick the elements to pursue, or return False if there is none. One that is at 0 is harmless."""
        candidates = np.flatnonzero((at.distances > 0) & (at.distances < math.inf))
        if len(candidates):
            self._pursued = pick(candidates[np.argsort(at.distances[candidates], kind="stable")])
            self._count = len(at.distances)
        return bool(len(candidates))

    def _elements(self, at: Measurement) -> NDArray[np.intp]:
        """A mask may have changed the number of elements. The nearest then stands for those pursued."""
        return self._pursued if len(at.distances) == self._count else at.distances.argsort()[:1]

    def _distance(self, at: Measurement) -> float:
        return float(at.distances[self._elements(at)].mean()) if len(at.distances) else math.inf

    def _try(self, point: Point) -> Measurement:
        self._calls += 1
        return self._measure(point)

    def _along(self, start: Measurement, step: Point, resizes: int = MAX_RESIZES) -> Measurement:
        """Return the best point in a direction, or `start`. The step grows if it gains, or else shrinks."""
        best, last, is_shrinking = start, start.point, False
        for _ in range(MAX_RESIZES):
            point = self._space.snapped(start.point + step)
            found = best if np.array_equal(point, last) else self._try(point)
            gain = self._distance(best) - self._distance(found)
            if gain > 0:
                best = found
            if is_shrinking and (gain > 0 or found is start):
                break
            if gain < 0 and (best is not start or (resizes := resizes - 1) <= 0):
                break
            is_shrinking |= gain < 0
            step, last = step * (0.25 if is_shrinking else 2), point
        return best

    def _by_chance(self, start: Measurement, step: Point | None) -> Measurement:
        is_at_rounding = step is not None and (abs(step) <= self._roundings(start.point)).all()
        best = start
        for _ in range(RANDOM_TRIES):
            if is_at_rounding:
                point = self._sampler.jittered(best.point, step != 0)
            else:
                point = self._sampler.mutated(best.point)
            found = self._try(point)
            before, after = self._distance(best), self._distance(found)
            if step is None and 0 < after != before and math.isfinite(after):
                root = self._try(best.point + (found.point - best.point) * before / (before - after))
                found = min(found, root, key=self._distance)
            best = min(best, found, key=self._distance)
            if not self._distance(best):
                break
        return best

    def _roundings(self, point: Point) -> Point:
        """Return for each element a change so small that rounding in the function can hide it."""
        sizes = np.zeros_like(point)
        for each in self._space.searched:
            if each.is_float:
                scale = abs(each.part(point)).max()
                each.part(sizes)[...] = 64 * torch.finfo(each.example.dtype).eps * scale
        return sizes

    def _newton_step(self, at: Measurement) -> Point | None:
        """Return the shortest step, as a share of each range, that takes the linearized distance to 0."""
        space, distance = self._space, self._distance(at)
        gradient = self._gradient(at, distance)
        gradient[((gradient > 0) & (at.point <= space.low)) | ((gradient < 0) & (at.point >= space.high))] = 0
        width = space.high - space.low
        if not (largest := abs(scaled := gradient * width).max()):
            return None
        scaled /= largest
        step: Point = -scaled * width * min(distance / largest / (scaled @ scaled), 1e3)
        return step

    def _gradient(self, at: Measurement, distance: float) -> Point:
        gradient, variables = np.zeros_like(at.point), at.attempt.inputs.variables
        seeds = at.meter.seeds(self._key, self._elements(at)) if variables else []
        if not seeds:
            return gradient
        largest = max(float(seed.abs().max()) for _, seed in seeds) or 1.0
        # A distance that is about to underflow has a gradient that would, so the seed is scaled up.
        for scale in (min(max(distance, 1e-60), 1) ** -0.5 / largest, 1 / largest):
            with faults.suppress(RuntimeError):  # An op has no derivative, or has overwritten what it saved.
                found = torch.autograd.grad(
                    [source for source, _ in seeds],
                    list(variables.values()),
                    [like_the_output(source, seed * scale) for source, seed in seeds],
                    retain_graph=True,
                    allow_unused=True,
                )
                for tensor, part in zip(variables, found, strict=True):
                    tensor.part(gradient)[...] = 0 if part is None else as_reals(part).numpy() / scale
            if np.isfinite(gradient).all():
                break
        return np.nan_to_num(gradient, posinf=0, neginf=0)
