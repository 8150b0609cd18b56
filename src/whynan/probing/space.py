"""The inputs that a probe may try. A point is all their searched elements, in one float64 array."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from whynan.batches import MAX_DEPTH, arrays_in, parts_of
from whynan.ops.spec import Interval
from whynan.probing import bounds
from whynan.torch_internals.autograd import next_node_number
from whynan.values import CHECKED

Point = NDArray[np.float64]
MAX_ELEMENTS = 1 << 22
TINY = 1e-10


@dataclass(frozen=True, eq=False)
class SearchedTensor:
    """One tensor among the inputs, and its place in a point."""

    name: str
    argument: int
    example: Tensor
    low: float
    high: float
    shape: tuple[int, ...]
    """That of its part of a point, where a complex number is a pair."""
    start: int
    stop: int

    @property
    def is_float(self) -> bool:
        return self.example.dtype in CHECKED

    def part(self, point: Point) -> Point:
        """Return a view of its elements in a point."""
        return point[self.start : self.stop].reshape(self.shape)

    def tensor(self, point: Point) -> Tensor:
        """Return a new tensor like the example, with the values that it has in a point."""
        values = torch.from_numpy(self.part(point))
        values = torch.view_as_complex(values.clone()) if self.example.is_complex() else values
        return torch.empty_like(self.example).copy_(values.to(self.example.dtype))


class BuiltInputs(NamedTuple):
    arguments: tuple[Any, ...]
    named: dict[str, Tensor]
    """Each tensor in them."""
    variables: dict[SearchedTensor, Tensor]
    """The leaves by which a descent can differentiate."""
    unwanted: set[int]
    """The `id`s of those whose gradient the user did not ask for."""
    first_node: int
    """An autograd node with a lower number is older than the call."""


class InputSpace:
    def __init__(self, inputs: Sequence[Any], names: Sequence[str], ranges: Any) -> None:
        self.inputs, self.names, self.has_ranges = tuple(inputs), tuple(names), ranges is not None
        self._arrays = [list(arrays_in(value, name)) for value, name in zip(inputs, names, strict=True)]
        self._shared = [{id(each): each for each in _without_data(value)} for value in inputs]
        self.searched: list[SearchedTensor] = []
        for argument, name, tensor, limits in self._limits(ranges):
            shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
            start = self.searched[-1].stop if self.searched else 0
            stop = start + int(np.prod(shape))
            self.searched.append(SearchedTensor(name, argument, tensor, *limits, shape, start, stop))
        parts = [bounds.as_reals(each.example).numpy().ravel() for each in self.searched]
        self.example: Point = np.concatenate([np.empty(0), *parts])
        sizes = [len(part) for part in parts]
        self.low: Point = np.repeat([each.low for each in self.searched], sizes)
        self.high: Point = np.repeat([each.high for each in self.searched], sizes)

    def _limits(self, ranges: Any) -> Iterator[tuple[int, str, Tensor, Interval]]:
        given, count = None if ranges is None else bounds.checked_ranges(ranges, self.names), 0
        for argument, arrays in enumerate(self._arrays):
            if given and not given[argument]:
                continue
            tensors = [(name, t) for name, t in arrays if isinstance(t, Tensor) and bounds.is_searchable(t)]
            if given and not tensors:
                raise TypeError(
                    f"{self.names[argument]} has a range, but no tensor of a kind that can be searched"
                )
            for name, tensor in tensors:
                if (count := count + tensor.numel()) > MAX_ELEMENTS:
                    raise ValueError(
                        f"probe searches at most {MAX_ELEMENTS:,} elements, and {name} takes it past that; "
                        "use a smaller example, or None as its range"
                    )
                wanted = given and given[argument]
                if limits := bounds.fitted(wanted, tensor, name) if wanted else bounds.span_of(tensor):
                    yield argument, name, tensor, limits

    def unsearched(self) -> list[str]:
        """Return the names of the tensors that are left as they are."""
        searched = {each.name for each in self.searched}
        return [name for arrays in self._arrays for name, _ in arrays if name not in searched]

    def has_tiny_values(self, point: Point) -> bool:
        return bool(((abs(point) < TINY) & (point != 0) & (point != self.example)).any())

    def snapped(self, point: Point) -> Point:
        """Return the nearest point that is within the ranges, and that the inputs' dtypes can hold."""
        point = np.clip(point, self.low, self.high)
        for each in self.searched:
            part = torch.from_numpy(point[each.start : each.stop])
            part.copy_(part.to(each.example.dtype.to_real()) if each.is_float else part.round())
        return point + 0.0  # This turns -0 into 0.

    def build(self, point: Point, *, for_descent: bool = False) -> BuiltInputs:
        """Return the arguments for a call. Every tensor is a copy, so the function may write to it."""
        built = BuiltInputs((), {}, {}, set(), next_node_number())
        searched = {each.name: each for each in self.searched}
        arguments, unsearched = [], dict[int, Tensor]()
        for value, arrays, shared in zip(self.inputs, self._arrays, self._shared, strict=True):
            copies = dict(shared)
            for name, example in arrays:
                if not isinstance(example, Tensor):
                    continue
                each = searched.get(name)
                if each is None and id(example) in unsearched:  # It is given twice.
                    copies[id(example)] = unsearched[id(example)]
                    continue
                tensor = each.tensor(point) if each else example.detach().clone()
                if example.requires_grad or (for_descent and each and each.is_float):
                    leaf = tensor.requires_grad_()
                    # The function may write in place to anything but a leaf that requires a gradient.
                    tensor = leaf if example.requires_grad and example.is_leaf else leaf.clone()
                    built.variables.update({each: leaf} if each else {})
                    built.unwanted.update(() if example.requires_grad else [id(leaf)])
                copies[id(example)] = built.named[name] = tensor
                unsearched.update({} if each else {id(example): tensor})
            arguments.append(copy.deepcopy(value, copies))
        return built._replace(arguments=tuple(arguments))


def _without_data(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Yield the objects in an argument that are passed as they are, such as a module or a lock."""
    if isinstance(value, Tensor | np.ndarray) and depth:
        return
    if depth and (type(value) in (list, tuple, dict, set) or next(arrays_in(value), None)):
        for _, part in parts_of(value):
            yield from _without_data(part, depth - 1)
    else:
        yield value
