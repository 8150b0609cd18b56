"""Recognizing a factorization that has failed on a finite matrix."""

from __future__ import annotations

from torch import Tensor

from whynan.graph.calls import Call
from whynan.ops.spec import Family
from whynan.values import all_finite, floats


def matrix_of(call: Call) -> Tensor:
    matrices: Tensor = call.get(call.op.schema.arguments[0])
    return matrices


def failed_matrices(call: Call) -> Tensor | None:
    """Return a mask of the matrices that a call has failed on, or None if it is no such call."""
    if call.op.spec.family not in (Family.CHOLESKY, Family.INVERSE) or len(outputs := call.outputs()) < 2:
        return None
    matrices, info = matrix_of(call), outputs[-1]
    if floats(matrices) is None or info.shape != matrices.shape[:-2] or not info.any():
        return None
    return info != 0 if all_finite([matrices]) else None
