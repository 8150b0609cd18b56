"""Counting a stored tensor's bad values, with only a small window of it in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from whynan.checkpoints.stored import Piece, Shape, StoredTensor
from whynan.results.checkpoints import Tally
from whynan.values import first_index

WINDOW = 1 << 20
"""The most elements that are mapped at a time."""


def can_be_bad(tensor: StoredTensor) -> bool:
    return tensor.is_float and tensor.dtype != torch.float4_e2m1fn_x2


def tally(tensor: StoredTensor) -> Tally:
    windows = (window for piece in tensor.pieces for window in _windows(piece))
    return reduce(_add, (_count(_load(window), window.corner) for window in windows), Tally())


def tally_number(number: float) -> Tally:
    return _count(torch.tensor(number, dtype=torch.float64), ())


def single_value(tensor: StoredTensor) -> float | None:
    """Return the value of a real tensor of one element, or None for any other tensor."""
    if math.prod(tensor.shape) != 1 or not tensor.pieces or tensor.pieces[0].span != 1:
        return None
    is_plain = tensor.dtype in (torch.int32, torch.int64, torch.float32, torch.float64)
    return _load(tensor.pieces[0]).item() if is_plain else None


def _windows(piece: Piece) -> Iterator[Piece]:
    """Halve a piece along its longest stride, until each part is small both on disk and in elements."""
    if max(piece.span, math.prod(piece.shape)) <= WINDOW:
        if piece.span:
            yield piece
        return
    dim = max(range(len(piece.shape)), key=lambda d: (piece.shape[d] > 1, piece.strides[d]))
    half = piece.shape[dim] // 2
    for start, size in ((0, half), (half, piece.shape[dim] - half)):
        corner = piece.corner and _with(piece.corner, dim, piece.corner[dim] + start)
        offset = piece.offset + start * piece.strides[dim]
        yield from _windows(replace(piece, shape=_with(piece.shape, dim, size), offset=offset, corner=corner))


def _with(numbers: Shape, dim: int, value: int) -> Shape:
    return (*numbers[:dim], value, *numbers[dim + 1 :])


def _load(piece: Piece) -> Tensor:
    width = piece.dtype.itemsize
    # The copy is aligned, which data in a legacy or safetensors file need not be.
    content = np.array(piece.extent.window(piece.offset * width, piece.span * width))
    return torch.from_numpy(content).view(piece.dtype).as_strided(piece.shape, piece.strides)


def _count(values: Tensor, corner: Shape | None) -> Tally:
    # The last dimension holds an element's components: two for a complex number, and otherwise one.
    parts = torch.view_as_real(values) if values.is_complex() else values.unsqueeze(-1)
    if parts.dtype != torch.float64:
        parts = parts.float()
    lowest, highest = map(float, parts.aminmax())
    if math.isfinite(lowest) and math.isfinite(highest):
        negative = int(torch.count_nonzero(parts < 0)) if lowest < 0 else 0
        return Tally(values.numel(), negative=negative, lowest=lowest, highest=highest)
    is_bad = ~parts.isfinite().all(-1)
    is_nan = parts.isnan().any(-1)
    nan, inf = int(is_nan.sum()), int((parts.isposinf().any(-1) & ~is_nan).sum())
    finite = parts[~is_bad]
    rest = _count(finite, None) if finite.numel() else Tally()
    first = None if corner is None else tuple(map(sum, zip(corner, first_index(is_bad), strict=True)))
    minus_inf = int(is_bad.sum()) - nan - inf
    return replace(rest, size=values.numel(), nan=nan, inf=inf, minus_inf=minus_inf, first_bad=first)


def _add(a: Tally, b: Tally) -> Tally:
    return Tally(
        size=a.size + b.size,
        nan=a.nan + b.nan,
        inf=a.inf + b.inf,
        minus_inf=a.minus_inf + b.minus_inf,
        negative=a.negative + b.negative,
        lowest=min((t.lowest for t in (a, b) if t.lowest is not None), default=None),
        highest=max((t.highest for t in (a, b) if t.highest is not None), default=None),
        first_bad=min((t.first_bad for t in (a, b) if t.first_bad is not None), default=None),
    )
