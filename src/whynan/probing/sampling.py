"""Random points, and random changes to a point."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from whynan.probing.corners import landmarks
from whynan.probing.space import InputSpace, Point, SearchedTensor


class PointSampler:
    def __init__(self, space: InputSpace, seed: int) -> None:
        self._space = space
        self.random = np.random.default_rng(seed)

    def sample(self) -> Point:
        """Return a uniform point, one whose inputs each have a style of their own, or a changed example."""
        point, way = self._space.example.copy(), self.random.integers(4)
        for each in self._space.searched if way else ():
            style = self._uniform if way == 1 else self._pick(self._styles)
            each.part(point)[...] = style(each)
        for _ in range(self.random.integers(1, 4) if way in (0, 3) else 0):
            point = self.mutated(point)
        return point

    def uniform(self) -> Point:
        return np.concatenate([np.ravel(self._uniform(each)) for each in self._space.searched])

    def mutated(self, point: Point) -> Point:
        """Return a point with one element, vector, slice or input changed."""
        point, each = point.copy(), self._pick(self._space.searched)
        values = each.part(point)
        fixed = [self.random.random() < 0.6 for _ in each.shape]
        index, other = (self._index(each, fixed) for _ in range(2))
        match self.random.integers(5):
            case 0:
                values[index] = self._pick(landmarks(each))
            case 1:
                values[index] = values[other]
            case 2:
                values[index] = self._uniform(each)[index]
            case 3:
                values[index] = self._pick(np.ravel(values))
            case _:
                step = (each.high - each.low) * 10 ** self.random.uniform(-3, 0) if each.is_float else 1
                values[index] += step * self.random.standard_normal(np.shape(values[index]))
        return point

    def jittered(self, point: Point, where: Any) -> Point:
        """Return a point with some elements moved by a few roundings, for a pole that must be hit exactly."""
        moved = point.copy()
        for each in self._space.searched:
            if each.is_float:
                units = self.random.integers(-2, 3, each.shape) * 2.0 ** self.random.integers(-1, 3)
                each.part(moved)[...] *= 1 + units * torch.finfo(each.example.dtype).eps
        return np.where(where, moved, point)

    @property
    def _styles(self) -> list[Any]:
        return [self._uniform, self._ends, self._grid, self._small, self._example]

    def _pick(self, choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def _index(self, each: SearchedTensor, fixed: list[bool]) -> tuple[Any, ...]:
        pairs = zip(each.shape, fixed, strict=True)
        return tuple(self.random.integers(size) if is_fixed else slice(None) for size, is_fixed in pairs)

    def _uniform(self, each: SearchedTensor) -> Point:
        margin = 0 if each.is_float else 0.5
        return self.random.uniform(each.low - margin, each.high + margin, each.shape)

    def _ends(self, each: SearchedTensor) -> Point:
        values = landmarks(each)[:3]
        return self.random.choice(values, each.shape, p=self.random.dirichlet(np.ones(len(values))))

    def _grid(self, each: SearchedTensor) -> Point:
        """Few distinct values give ties and exact cancellations."""
        return self.random.choice(np.linspace(each.low, each.high, self._pick([3, 5, 9])), each.shape)

    def _small(self, each: SearchedTensor) -> Point:
        """A wide range has most of its orders of magnitude near 0."""
        nearest = min(max(0, each.low), each.high)
        return nearest + (self._uniform(each) - nearest) * 10 ** self.random.uniform(-6 * each.is_float, 0)

    def _example(self, each: SearchedTensor) -> Point:
        return each.part(self._space.example)
