"""Telling whether tensors are finite: quickly for a healthy step, exactly for a failed one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from whynan.torch_internals.measuring import local_values, norms


def alarm(tensors: Iterable[Tensor]) -> Tensor | None:
    """One number, still on the device, that is finite only if all of `tensors` are.

    It can also overflow on finite values, so a tripped alarm needs confirming.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in map(local_values, tensors):
        if not values.is_meta:
            groups.setdefault((values.device, values.dtype), []).append(values)
    if not groups:
        return None
    device = next(iter(groups))[0]
    with torch.no_grad():
        return torch.stack(
            [torch.stack(list(norms(group))).max().to(device) for group in groups.values()]
        ).max()


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Exact, at the cost of one sync where the answer is yes and nothing is huge."""
    quick = alarm(tensors)
    return quick is None or bool(quick.isfinite()) or not any(map(is_bad, tensors))


def is_bad(tensor: Tensor) -> bool:
    return bool(bad_mask(tensor).any())


def bad_mask(tensor: Tensor) -> Tensor:
    values = local_values(tensor)
    if values.is_meta or not (values.is_floating_point() or values.is_complex()):
        return torch.zeros((), dtype=torch.bool)
    return ~(values.float() if values.element_size() == 1 else values).isfinite()  # float8 has no isfinite


def spoiled_mask(tensor: Tensor) -> Tensor:
    """Where it is NaN or +Inf. A weight or an input may hold -Inf on purpose, as a mask."""
    bad, values = bad_mask(tensor), local_values(tensor)
    return bad & (values != -torch.inf) if bad.any() else bad


def spoiled_among(tensors: Mapping[str, Tensor]) -> list[str]:
    if all_finite([tensor for tensor in tensors.values() if _has_norm(tensor)]):
        return []
    return [name for name, tensor in tensors.items() if spoiled_mask(tensor).any()]


def _has_norm(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


def kind_of_bad(tensors: Iterable[Tensor]) -> str:
    """ "NaN" if any of them holds one, otherwise "Inf"."""
    return "NaN" if any(local_values(tensor).isnan().any() for tensor in tensors) else "Inf"
