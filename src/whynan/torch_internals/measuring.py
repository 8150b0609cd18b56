"""Reading magnitudes without side effects: many norms at once, and what a graph has saved."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

CAN_READ_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
"""torch 2.9 cannot say whether unpacking a saved tensor would run a hook, such as a checkpoint's rerun."""

_ORDINARY = (Tensor, torch.nn.Parameter)


def local_values(tensor: Tensor) -> Tensor:
    """The dense values that this process holds: a DTensor's shard, a sparse tensor's entries."""
    if type(tensor) not in _ORDINARY:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The 2-norm of each of several tensors with one device and dtype."""
    # A float16 norm overflows on ordinary values, and a bfloat16 one has two digits.
    wider = torch.float32 if tensors[0].dtype in (torch.float16, torch.bfloat16) else None
    result: Sequence[Tensor] = torch._foreach_norm(list(tensors), 2, dtype=wider)
    return result


def saved_tensors(node: Any) -> Iterator[tuple[str, Tensor]]:
    """The dense floating-point tensors that an autograd node keeps as they are, by name."""
    for attribute in _saved_attributes(node.__class__):
        saved = getattr(node, attribute)
        if getattr(saved, "unpack_hook", True) is not None:  # also passes over lists of tensors
            continue
        tensor = saved.data
        if (
            type(tensor) is Tensor
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and not tensor.is_meta
            and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
            and tensor.numel()
            and not tensor._is_zerotensor()
            and tensor.untyped_storage().nbytes()  # FSDP frees storages, and reading one segfaults
        ):
            yield attribute.removeprefix("_raw_saved_"), tensor


@functools.cache
def _saved_attributes(kind: type) -> tuple[str, ...]:
    return tuple(
        name for name in dir(kind) if name.startswith("_raw_saved_") and name != "_raw_saved_tensors"
    )


def output_dtype(node: Any) -> torch.dtype:
    """The dtype of what the node's forward op returned."""
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype
