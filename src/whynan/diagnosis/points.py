"""Single elements of recorded operands, and the step from an element back to those that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.diagnosis.wording import Number
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.values import Index, broadcast_index, floats, storage_id, unravel

MAX_MOVED_ELEMENTS = 1 << 22
PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "mv": ("self", "vec"), "dot": ("self", "tensor")}
PRODUCTS |= {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
REDUCTIONS = (
    "sum",
    "nansum",
    "mean",
    "prod",
    "amax",
    "amin",
    "max",
    "min",
    "linalg_vector_norm",
    "var",
    "std",
)
ALONG_A_ROW = ("_softmax", "_safe_softmax", "_log_softmax")


class Point(NamedTuple):
    """An argument of a call: one element of a tensor, or a Python number."""

    call: Call
    argument: str
    value: Number | None
    """None where the tensor has been overwritten."""
    tensor: Tensor | None = None
    at: Index = ()

    @property
    def extremity(self) -> float:
        """How far its magnitude is from 1, on a log scale."""
        return -1.0 if self.value is None else abs(math.log(abs(self.value))) if self.value else math.inf


def point(evidence: Evidence, call: Call, argument: str, tensor: Tensor, at: Index) -> Point:
    values = evidence.intact(call, tensor)
    return Point(call, argument, None if values is None else values[at].item(), tensor, at)


def makers(evidence: Evidence, call: Call, index: Index) -> list[Point]:
    """The operand elements that decide the element `index` of a call's result; [] where that is not known."""
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in call.inputs()):
        return []
    if call.op.pointwise or call.op.name in ALONG_A_ROW:
        return list(_aligned(evidence, call, index))
    recorded = evidence.as_recorded(call)
    if call.only_moves:
        return _moved(evidence, call, index)
    if recorded is None:
        return []
    if call.op.name in PRODUCTS:
        return _largest_term(evidence, call, recorded, index)
    if call.op.name == "cumprod" and index:
        return [_deciding_factor(evidence, call, recorded, index)]
    if call.op.name in REDUCTIONS and call.args[0].numel():
        return _deciding_element(evidence, call, recorded, index)
    return []


def _aligned(evidence: Evidence, call: Call, index: Index) -> Iterator[Point]:
    for name, value in call.operands():
        if not isinstance(value, Tensor):
            is_option = (isinstance(value, bool) and name != "other") or (name, value) == ("alpha", 1)
            if call.op.pointwise and not is_option:
                yield Point(call, name, value)
        elif value.dim() <= len(index):
            at = broadcast_index(index, value.shape)
            if all(position < size for position, size in zip(at, value.shape, strict=True)):
                yield point(evidence, call, name, value, at)


def _moved(evidence: Evidence, call: Call, index: Index) -> list[Point]:
    """Run the op on the positions of its operands' elements."""
    starts: list[tuple[int, str, Tensor]] = []
    count = 1

    def as_positions(name: str, value: Any) -> Any:
        nonlocal count
        if not isinstance(value, Tensor):
            return 0 if isinstance(value, float) or name in ("value", "other", "fill_value") else value
        if floats(value) is None:
            return evidence.intact(call, value)
        starts.append((count, name, value))
        count += value.numel()
        return torch.arange(starts[-1][0], count, dtype=torch.float64, device=value.device).view(value.shape)

    movable = [tensor for tensor in call.inputs() if floats(tensor) is not None]
    if not movable or sum(tensor.numel() for tensor in movable) > MAX_MOVED_ELEMENTS:
        return []
    try:
        position = int(call.rerun(as_positions)[0][index])
    except (RuntimeError, TypeError):
        return []
    for start, name, tensor in reversed(starts):
        if position >= start:
            return [point(evidence, call, name, tensor, unravel(position - start, tensor.shape))]
    return [Point(call, "value", None)]


def _largest_term(evidence: Evidence, call: Call, recorded: Call, index: Index) -> list[Point]:
    left_name, right_name = PRODUCTS[call.op.name]
    left, right = recorded.get(left_name), recorded.get(right_name)
    row = index[: left.dim() - 1]
    batch, column = (index[:-2], index[-1:]) if right.dim() > 1 else ((), ())
    terms = left[row].abs().double() * right[(*batch, slice(None), *column)].abs().double()
    if not terms.numel():
        return []
    inner = int(terms.argmax())
    return [
        point(evidence, call, left_name, call.get(left_name), (*row, inner)),
        point(evidence, call, right_name, call.get(right_name), (*batch, inner, *column)),
    ]


def _deciding_factor(evidence: Evidence, call: Call, recorded: Call, index: Index) -> Point:
    """The first negative factor of a running product, or else its most extreme one."""
    dim = call.get("dim") % len(index)
    factors = recorded.args[0][(*index[:dim], slice(index[dim] + 1), *index[dim + 1 :])].real
    at = int((factors < 0).byte().argmax() if (factors < 0).any() else factors.log().abs().argmax())
    return point(evidence, call, "self", call.args[0], (*index[:dim], at, *index[dim + 1 :]))


def reduced_dims(call: Call) -> list[int]:
    rank, dim = call.args[0].dim(), call.get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or range(rank))
    return sorted(d % rank for d in dims) if rank else []


def _deciding_element(evidence: Evidence, call: Call, recorded: Call, index: Index) -> list[Point]:
    values, dims = recorded.args[0], reduced_dims(call)
    outer = iter([at for d, at in enumerate(index) if d not in dims] if call.get("keepdim") else index)
    selector = [slice(None) if d in dims else next(outer) for d in range(values.dim())]
    group = values[tuple(selector)]
    name = call.op.name
    if name in ("sum", "mean") and not group.is_complex() and group.sum() < 0:
        weights = -group
    elif name == "prod":
        weights = group.abs().log().abs()
    else:
        weights = group if name in ("max", "amax") else -group if name in ("min", "amin") else group.abs()
    inner = iter(unravel(int(weights.argmax()), group.shape))
    at = tuple(next(inner) if isinstance(part, slice) else part for part in selector)
    return [point(evidence, call, "self", call.args[0], at)]


def producer(evidence: Evidence, element: Point) -> tuple[Call, Tensor, Index] | None:
    """The recorded call that last wrote an element, with its output and the element's index in it."""
    tensor = element.tensor
    if tensor is None:
        return None
    offset = int(tensor.storage_offset()) + sum(
        at * stride for at, stride in zip(element.at, tensor.stride(), strict=True)
    )
    history = [*evidence.ancestors, *([evidence.forward] if evidence.forward else [])]
    for call in sorted(history, key=lambda call: -call.site.clock):
        if call.site.clock < element.call.site.clock:
            for part in call.parts():
                for output in part.outputs():
                    if storage_id(output) == storage_id(tensor):
                        if output.dtype != tensor.dtype:
                            return None
                        if (index := _index_at(output, offset)) is not None:
                            return part, output, index
    return None


def _index_at(tensor: Tensor, offset: int) -> Index | None:
    offset -= int(tensor.storage_offset())
    index = [0] * tensor.dim()
    for dim in sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]):
        if tensor.shape[dim] > 1 and tensor.stride(dim):
            index[dim], offset = divmod(offset, tensor.stride(dim))
    return (
        tuple(index)
        if not offset and all(0 <= at < n for at, n in zip(index, tensor.shape, strict=True))
        else None
    )
