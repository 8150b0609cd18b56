"""Saying in one sentence how a failing input differs from the example. Each clause is read off the values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from whynan.probing.space import InputSpace, Point, SearchedTensor

MAX_LISTED = 8
MAX_COMPARED = 256
_ALL = slice(None)
BlockIndex = tuple[Any, ...]


def describe(space: InputSpace, point: Point) -> str:
    changed = _changed_tensors(space, point)
    if not changed:
        return "The example itself fails."
    told: set[SearchedTensor] = set()
    clauses = [_Difference(space, point, each).clause(told) for each in changed if each not in told]
    sentence = "; ".join(clauses)
    is_all = all((each.part(point) != each.part(space.example)).all() for each in changed)
    rest = "" if is_all and len(changed) == len(space.names) else " The rest is as in the example."
    return f"{sentence[0].upper()}{sentence[1:]}.{rest}"


def has_related_parts(space: InputSpace, point: Point) -> bool:
    """Return whether the sentence would say that two things are equal, opposite or parallel."""
    differences = (_Difference(space, point, each) for each in _changed_tensors(space, point))
    return any(not each.pattern() and next(each.relations(set()), None) for each in differences)


def is_easily_told(space: InputSpace, point: Point) -> bool:
    """Return whether the sentence would give the whole difference, and not just a count of elements."""
    differences = (_Difference(space, point, each) for each in _changed_tensors(space, point))
    return all(each.few() or each.pattern() or next(each.relations(set()), None) for each in differences)


def _changed_tensors(space: InputSpace, point: Point) -> list[SearchedTensor]:
    return [each for each in space.searched if (each.part(point) != each.part(space.example)).any()]


def spelled(value: Any, dtype: torch.dtype) -> str:
    """Return the shortest literal that gives exactly this value in `dtype`."""
    if dtype.is_complex:
        return f"complex({spelled(value.real, dtype.to_real())}, {spelled(value.imag, dtype.to_real())})"
    if not dtype.is_floating_point:
        return str(bool(value) if dtype == torch.bool else int(value))
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    exact = next(each for each in shortened if torch.tensor(each, dtype=dtype, device="cpu").item() == value)
    return repr(exact).removesuffix(".0")


def literal(values: Any, dtype: torch.dtype) -> str:
    """Return an array as nested lists, or one value as a number."""
    if np.ndim(values) == 0:
        return spelled(values, dtype)
    return f"[{', '.join(literal(each, dtype) for each in values)}]"


def subscript(index: BlockIndex) -> str:
    """Return "[1, :, 2]", or nothing for the whole tensor."""
    text = ", ".join(":" if at == _ALL else str(at) for at in index).rstrip(":, ")
    return text and f"[{text}]"


def values_in(tensor: SearchedTensor, point: Point) -> Any:
    """Return a tensor's part of a point, in the tensor's own shape."""
    part = tensor.part(point)
    return np.asarray(part[..., 0] + 1j * part[..., 1]) if tensor.example.is_complex() else part


def block_around(changed: Any) -> BlockIndex:
    """Return the index of the smallest element, vector or slice that holds every True of a mask."""
    if changed.ndim == 0:
        return ()
    index = tuple(int(at[0]) if (at == at[0]).all() else _ALL for at in np.nonzero(changed))
    return index if changed[index].size < changed.size else (_ALL,) * changed.ndim


class _Difference:
    """How one tensor differs from its example."""

    def __init__(self, space: InputSpace, point: Point, tensor: SearchedTensor) -> None:
        self._space, self._point, self._tensor, self._dtype = space, point, tensor, tensor.example.dtype
        self._values, self._before = values_in(tensor, point), values_in(tensor, space.example)
        self._changed = np.asarray(self._values != self._before)
        self._block = block_around(self._changed)

    def clause(self, told: set[SearchedTensor]) -> str:
        """Return the most telling clause. `told` gets any other tensor that it covers."""
        return self.pattern() or next(self.relations(told), None) or self.few() or self._count()

    def pattern(self) -> str | None:
        return self._constant((_ALL,) * self._values.ndim) or self._constant(self._block) or self._class()

    def _name(self, index: BlockIndex, tensor: SearchedTensor | None = None) -> str:
        name = (tensor or self._tensor).name
        if len(index) == 2 and index.count(_ALL) == 1:
            return f"column {index[1]} of `{name}`" if index[0] == _ALL else f"row {index[0]} of `{name}`"
        return f"`{name}{subscript(index)}`"

    def _constant(self, index: BlockIndex) -> str | None:
        values = np.ravel(self._values[index])
        if len(values) < 2 or (values != values[0]).any():
            return None
        value = spelled(values[0], self._dtype)
        is_special = not self._tensor.is_float or values[0] in (0, self._tensor.low, self._tensor.high)
        return f"{self._name(index)} is " + (f"all {value}" if is_special else f"constant, at {value}")

    def _class(self) -> str | None:
        lost = np.unique(self._before[self._changed])
        if self._tensor.is_float or len(lost) != 1 or self._changed.sum() < 2:
            return None
        for index in (_ALL,) * self._values.ndim, self._block:
            if (count := int(np.sum(self._values[index] == lost[0]))) < 2:
                share = "only one element" if count else "no element"
                return f"{share} of {self._name(index)} is {spelled(lost[0], self._dtype)}"
        return None

    def relations(self, told: set[SearchedTensor]) -> Iterator[str]:
        """Compare the changed block, and each slice that holds it, with its like here and in other inputs."""
        whole, block = (_ALL,) * self._values.ndim, self._block
        slices = [(*whole[:dim], at, *whole[dim + 1 :]) for dim, at in enumerate(block)]
        for index in [block, *slices]:
            mine = self._values[index]
            for other in self._space.searched:
                is_alike = other is not self._tensor and other.example.shape == self._values.shape
                if is_alike and (how := self._relation(mine, values_in(other, self._point)[index])):
                    rest = values_in(other, self._point) != values_in(other, self._space.example)
                    told.update([other] if np.sum(rest) == np.sum(np.asarray(rest)[index]) else [])
                    yield f"{self._name(index)} and {self._name(index, other)} are {how}"
            yield from self._like_a_first_vector(index)
            for dim in (dim for dim, at in enumerate(index) if at != _ALL):
                for position in range(min(self._values.shape[dim], MAX_COMPARED)):
                    twin = (*index[:dim], position, *index[dim + 1 :])
                    if twin != index and (how := self._relation(mine, self._values[twin])):
                        pair = (twin, index) if position < index[dim] else (index, twin)
                        yield f"{self._pair(*pair)} are {how}"

    def _like_a_first_vector(self, index: BlockIndex) -> Iterator[str]:
        mine = self._values[index]
        for other in self._space.searched:
            shape = other.example.shape
            if shape != self._values.shape and np.ndim(mine) == 1 and shape[-1:] == mine.shape:
                first = (*[0] * (len(shape) - 1), _ALL)
                if how := self._relation(mine, values_in(other, self._point)[first]):
                    yield f"{self._name(index)} and {self._name(first, other)} are {how}"

    def _pair(self, first: BlockIndex, second: BlockIndex) -> str:
        if len(first) != 2 or first.count(_ALL) != 1:
            return f"{self._name(first)} and {self._name(second)}"
        noun, dim = ("columns", 1) if first[0] == _ALL else ("rows", 0)
        return f"{noun} {first[dim]} and {second[dim]} of `{self._tensor.name}`"

    def _relation(self, one: Any, other: Any) -> str | None:
        one, other = np.ravel(one), np.ravel(other)
        if len(one) == 1 and (
            one[0] in (0, self._tensor.low, self._tensor.high) or not self._tensor.is_float
        ):
            return None  # Its value says more, and may be shared by chance.
        if np.array_equal(one, other):
            return "equal"
        if not self._dtype.is_floating_point or not (one.any() and other.any()):
            return None
        if np.array_equal(one, -other):
            return "opposite"
        one, other = one / abs(one).max(), other / abs(other).max()
        error = min(abs(one - other).max(), abs(one + other).max())
        return "parallel" if len(one) > 1 and error <= 2 * torch.finfo(self._dtype).eps else None

    def few(self) -> str | None:
        count, block = int(self._changed.sum()), self._values[self._block]
        if np.size(block) <= MAX_LISTED and (count == np.size(block) or count > 2):
            return f"{self._name(self._block)} is {literal(block, self._dtype)}"
        if count <= MAX_LISTED // 2:
            places = (tuple(map(int, at)) for at in np.argwhere(self._changed))
            return ", ".join(f"{self._name(at)} is {spelled(self._values[at], self._dtype)}" for at in places)
        return None

    def _count(self) -> str:
        count, size = int(self._changed.sum()), np.size(self._values[self._block])
        values = np.unique(self._values[self._changed])
        part = "all" if count == size else f"{count:,} of the"
        share = f"{part} {size:,} elements of {self._name(self._block)}"
        if len(values) == 1:
            return f"{share} are changed to {spelled(values[0], self._dtype)}"
        sizes = abs(values) if self._dtype.is_complex else values
        kind = "magnitudes" if self._dtype.is_complex else "values"
        return f"{share} are changed, to {kind} from {sizes.min():.4g} to {sizes.max():.4g}"
