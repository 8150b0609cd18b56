"""What real data does: zeros, the ends of a range, equal rows, an empty mask, an absent class.

The corners that change least come first, so that the first failure is the one that says most.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from whynan.probing.space import InputSpace, Point, SearchedTensor

MAX_CLASSES = 8
MAX_COMBINATIONS = 81
_PARALLEL = (1.0, -1.0, 0.5, 2.0)
Change = tuple[SearchedTensor, Any, Any]
"""A tensor, an index into it, and what to write there."""


def corners(space: InputSpace) -> Iterator[Point]:
    """Yield the example with each corner in it, where that stays within the ranges."""
    for kind in (_classes, _related_rows, _related_inputs, _constant_rows, _constants, _patterns):
        for each in space.searched:
            for change in kind(each, space):
                if (point := _changed(space, [change])) is not None:
                    yield point
    fills = [[(each, ..., value) for value in landmarks(each)[:3]] for each in space.searched]
    for changes in itertools.islice(itertools.product(*fills), MAX_COMBINATIONS):
        if (point := _changed(space, changes)) is not None:
            yield point


def landmarks(tensor: SearchedTensor) -> list[float]:
    """Return the values at which things tend to break: 0, the ends, 1, -1, and some that nearly vanish."""
    values = [0.0, tensor.low, tensor.high, 1.0, -1.0]
    if tensor.is_float:
        limits = torch.finfo(tensor.example.dtype)
        values += [limits.eps / 4, limits.tiny**0.5 / 16, limits.tiny]
    return list(dict.fromkeys(value for value in values if tensor.low <= value <= tensor.high))


def _changed(space: InputSpace, changes: Any) -> Point | None:
    point = space.example.copy()
    for tensor, index, values in changes:
        tensor.part(point)[index] = values
    return point if ((space.low <= point) & (point <= space.high)).all() else None


def _at(dim: int, position: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, position)


def _dims(tensor: SearchedTensor) -> list[int]:
    return [dim for dim in range(tensor.example.dim()) if tensor.shape[dim] > 1]


def _classes(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    """Yield labels, or a mask, in which one value is absent or comes only once."""
    labels = tensor.part(space.example)
    present: Any = [] if tensor.is_float else np.unique(labels)[::-1][:MAX_CLASSES]
    for keeps_one, label in itertools.product((False, True), present):
        chosen = np.array(labels == label)
        chosen.flat[np.argmax(chosen)] = not keeps_one
        yield tensor, chosen, next((each for each in present if each != label), tensor.low)


def _related_rows(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    values = tensor.part(space.example)
    for factor, dim in itertools.product(_PARALLEL if tensor.is_float else [1.0], _dims(tensor)):
        yield tensor, _at(dim, 1), factor * values[_at(dim, 0)]
    for dim in _dims(tensor):
        if tensor.shape[dim] > 2 and tensor.is_float:
            yield tensor, _at(dim, 2), (values[_at(dim, 0)] + values[_at(dim, 1)]) / 2


def _related_inputs(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    for other in space.searched:
        if other is tensor or other.is_float != tensor.is_float:
            continue
        values = other.part(space.example)
        if other.shape == tensor.shape:
            yield from ((tensor, ..., factor * values) for factor in _PARALLEL)
        elif tensor.shape and other.shape[-1:] == tensor.shape[-1:]:  # They may be two sets of vectors.
            first = values.reshape(-1, other.shape[-1])[0]
            yield from ((tensor, (0,) * (len(tensor.shape) - 1), factor * first) for factor in _PARALLEL)


def _constant_rows(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    """Yield one constant vector or slice along each dimension, and last of all one element."""
    values, rank = tensor.part(space.example), tensor.example.dim()
    vectors = [tuple(slice(None) if at == dim else 0 for at in range(rank)) for dim in _dims(tensor)[::-1]]
    for index in (*vectors, *(_at(dim, 0) for dim in _dims(tensor))):
        ordinary = np.ravel(values[index])[0]
        ordinary = np.round(ordinary * 8) / 8 or ordinary  # The mean of such a value is exact.
        yield from ((tensor, index, value) for value in (ordinary, *landmarks(tensor)[:3]))
    yield from ((tensor, (0,) * rank, value) for value in landmarks(tensor))


def _constants(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    middle = (tensor.low + tensor.high) / 2
    yield from ((tensor, ..., value) for value in (*landmarks(tensor), middle))
    for dim in _dims(tensor):
        yield tensor, ..., tensor.part(space.example)[_at(dim, slice(1))]


def _patterns(tensor: SearchedTensor, space: InputSpace) -> Iterator[Change]:
    """Yield one-hot rows, alternating ends, identity matrices, and the example shrunk toward 0."""
    pairs = [(tensor.high, tensor.low), (tensor.low, tensor.high), (tensor.high, 0.0), (1.0, 0.0)]
    for dim, (marked, rest) in itertools.product(_dims(tensor), dict.fromkeys(pairs)):
        for where in (0, slice(None, None, 2)):
            values = np.full(tensor.shape, rest)
            values[_at(dim, where)] = marked
            yield tensor, ..., values
    if tensor.is_float:
        if len(tensor.shape) > 1:
            yield from ((tensor, ..., sign * np.eye(tensor.shape[-2], tensor.shape[-1])) for sign in (1, -1))
        yield from ((tensor, ..., scale * tensor.part(space.example)) for scale in (1e-3, 1e-6, 1e-12, 1e-22))
