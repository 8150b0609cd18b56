"""Cutting a record of large tensors down to a part, so that a trial takes little time and memory."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from whynan.repair.steps import Record, Step

MAX_ELEMENTS = 1 << 21
"""A trial holds about ten copies of its operands."""


def thinned(record: Record, bad: Tensor | None) -> Record | None:
    """The record with few enough elements for a trial, or None if it cannot be cut that far.

    One dimension of the largest operand is cut, in every tensor that shares it. The positions kept are
    those of its extremes, of some bad elements and of some others.
    """
    largest = max(_operands(record), key=Tensor.numel, default=None)
    if largest is None or largest.numel() <= MAX_ELEMENTS:
        return record
    allowed = [MAX_ELEMENTS * size // largest.numel() for size in largest.shape]
    dim = next((dim for dim, most in enumerate(allowed) if most >= 4), None)
    if dim is None or largest.layout != torch.strided or largest.is_complex():
        return None
    size, from_end = largest.shape[dim], dim - largest.dim()
    positions = _positions(largest, bad, dim, allowed[dim])
    pieces: dict[int, Tensor] = {}
    steps: dict[Step, Step] = {}

    def cut(_: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dim() < -from_end or value.shape[from_end] != size:
            return value
        if id(value) not in pieces:
            pieces[id(value)] = value.index_select(from_end, positions.to(value.device))
        return pieces[id(value)]

    def cut_step(step: Step, depth: int = 8) -> Step:
        if step not in steps:
            links = [(each, step.makers[id(each)]) for each in step.call.inputs() if step.maker(each)]
            makers = {
                id(cut("", operand)): (cut_step(maker, depth - 1), output)
                for operand, (maker, output) in (links if depth else ())
            }
            steps[step] = dataclasses.replace(step, call=step.call.substituted(cut), makers=makers)
        return steps[step]

    part = dataclasses.replace(
        record,
        forward=record.forward and cut_step(record.forward),
        culprit=record.culprit and cut_step(record.culprit),
        gradient=cut("", record.gradient),
        nearby=(),
        part=f"{len(positions):,} of the {size:,} positions along dimension {dim} of ",
    )
    return part if all(each.numel() <= MAX_ELEMENTS for each in _operands(part)) else None


def is_small(step: Step) -> bool:
    return all(operand.numel() <= 4 * MAX_ELEMENTS for operand in step.call.inputs())


def _operands(record: Record) -> list[Tensor]:
    return [each for step in (record.forward, record.culprit) if step for each in step.call.inputs()]


def _positions(tensor: Tensor, bad: Tensor | None, dim: int, most: int) -> Tensor:
    size, others = tensor.shape[dim], [each for each in range(tensor.dim()) if each != dim]
    lows, highs = (tensor.amin(others), tensor.amax(others)) if others else (tensor, tensor)
    chosen = {int(lows.argmin()), int(highs.argmax())}
    if bad is not None and bad.dim() > dim and bad.shape[dim] == size:
        guilty = bad.any([each for each in range(bad.dim()) if each != dim]) if bad.dim() > 1 else bad
        chosen.update(guilty.nonzero().flatten()[: min(most // 4, 1024)].tolist())
    spread = range(0, size, max(-(-size // (most - len(chosen))), size // 4096))
    return torch.tensor(sorted({*chosen, *spread}))
