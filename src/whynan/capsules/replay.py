"""Running a capsule's slice of ops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from whynan.capsules import allowlist, arguments
from whynan.capsules.format import MAX_TENSOR_BYTES, SavedCall, Slice
from whynan.results.codec import FormatError
from whynan.torch_internals.clean_thread import derivatives
from whynan.torch_internals.operators import enum_arguments, named_arguments

MISFITS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError, ArithmeticError)
"""What torch raises for arguments that do not suit an op."""


@dataclass(frozen=True)
class SliceResult:
    """What the last op, or its derivative, came to."""

    nans: int
    infinities: int
    elements: int
    recurs: bool


def run(piece: Slice, saved: Mapping[str, Tensor]) -> SliceResult:
    """Raises a FormatError for an op that is not allowed or does not fit its arguments."""
    tensors = dict(saved)
    for op in piece.ops[:-1]:
        with _refusing(op):
            tensors.update(zip(op.outputs, _call(op, tensors), strict=True))
    with _refusing(piece.ops[-1]):
        results = _conclude(piece, tensors)
        nans = sum(int(result.isnan().sum()) for result in results)
        infinities = sum(int((result.isinf() & ~result.isnan()).sum()) for result in results)
    recurs = nans > 0 or (infinities > 0 and not piece.expects_nan)
    return SliceResult(nans, infinities, sum(result.numel() for result in results), recurs)


def vet(piece: Slice, saved: Mapping[str, Tensor]) -> None:
    """Refuse a slice that is not allowed or needs too much memory, by running it on shapes alone."""
    for op in piece.ops:
        allowlist.operator(op.name)
    tensors = {name: tensor.to("meta") for name, tensor in saved.items()}
    needed = 0
    for op in piece.ops:
        with _refusing(op):
            if op is piece.ops[-1] and op.name.partition(".")[0] in allowlist.SEQUENCE_KERNELS:
                needed += _bytes_for_all_pairs(op, tensors)
            else:
                results = _call(op, tensors)
                tensors.update(zip(op.outputs, results, strict=True))
                needed += sum(result.numel() * result.element_size() for result in results)
        if needed > MAX_TENSOR_BYTES:
            raise FormatError(f"its ops would compute more than the limit of {MAX_TENSOR_BYTES >> 20} MiB")


def _bytes_for_all_pairs(op: SavedCall, tensors: Mapping[str, Tensor]) -> int:
    """About what a kernel needs that pairs each position of its first argument with each of a sequence."""
    values = [arguments.decode(argument, tensors) for argument in op.args]
    longest = max(max(value.shape, default=1) for value in values if isinstance(value, Tensor))
    return 8 * math.prod(values[0].shape[:-1]) * longest


def _conclude(piece: Slice, tensors: dict[str, Tensor]) -> list[Tensor]:
    last, derivative = piece.ops[-1], piece.derivative
    if derivative is None:
        return [_call(last, tensors)[piece.output]]
    leaves = {name: arguments.named(name, tensors).detach().requires_grad_() for name in derivative.inputs}
    gradient = None if derivative.gradient is None else arguments.named(derivative.gradient, tensors)
    with torch.enable_grad():
        result = _call(last, {**tensors, **leaves})[piece.output]
        return derivatives(result, list(leaves.values()), gradient, derivative.order)


def _call(op: SavedCall, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    args = [arguments.decode(argument, tensors) for argument in op.args]
    kwargs = {name: arguments.decode(argument, tensors) for name, argument in op.kwargs.items()}
    operator = allowlist.operator(op.name)
    given = dict(zip(named_arguments(operator, (), {}), args, strict=False), **kwargs)
    if any(isinstance(given.get(name), int) for name in enum_arguments(operator)):
        raise FormatError(f"{op.name} is given a number for a dtype, a layout or a memory format")
    allowlist.check_arguments(op.name, named_arguments(operator, args, kwargs))
    results = operator(*args, **kwargs)
    return (
        [results] if isinstance(results, Tensor) else [each for each in results if isinstance(each, Tensor)]
    )


@contextlib.contextmanager
def _refusing(op: SavedCall) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except MISFITS as error:
        reason = str(error).partition("\n")[0]
        raise FormatError(f"{op.name} rejects its arguments: {reason}") from None
