"""Compute many magnitudes on their devices, and read them with one sync."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from whynan.torch_internals.tensors import norms


def for_each_kind(
    work: Callable[[list[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Return a result for each tensor, from one call of `work` for each device and dtype.

    A foreach op is one launch only for tensors that agree in both.
    """
    kinds, results = defaultdict(list), list(tensors)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype].append(index)
    for indices in kinds.values():
        for index, result in zip(indices, work([tensors[index] for index in indices]), strict=True):
            results[index] = result
    return results


def copied_together(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return flat copies of tensors with one device and dtype, made in one launch."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    return torch.cat(flat).split_with_sizes([len(each) for each in flat])


class BatchedRead:
    """Deferred `.item()` calls. Use it with gradients disabled.

    `scalars` and `norms` each return a list of zeros, which `complete` fills in.
    """

    def __init__(self) -> None:
        self._waiting: dict[torch.device, list[tuple[Tensor, list[float], int]]] = defaultdict(list)

    def scalars(self, tensors: Sequence[Tensor]) -> list[float]:
        results = [0.0] * len(tensors)
        for index, tensor in enumerate(tensors):
            self._waiting[tensor.device].append(
                (tensor.reshape(()) if tensor.ndim else tensor, results, index)
            )
        return results

    def norms(self, tensors: Sequence[Tensor]) -> list[float]:
        results = [0.0] * len(tensors)
        for index, size in enumerate(for_each_kind(norms, tensors)):
            self._waiting[size.device].append((size, results, index))
        return results

    def complete(self) -> None:
        # Moving a CPU value to an accelerator would wait for it, so each side is gathered apart.
        on_cpu = [entries for device, entries in self._waiting.items() if device.type == "cpu"]
        others = [entries for device, entries in self._waiting.items() if device.type not in ("cpu", "meta")]
        for side in filter(None, (on_cpu, others)):
            vectors = [torch.stack([tensor for tensor, _, _ in entries]) for entries in side]
            first = vectors[0]
            joined = torch.cat([vector.to(first.device) for vector in vectors]) if len(vectors) > 1 else first
            for (_, results, index), value in zip(itertools.chain(*side), joined.tolist(), strict=True):
                results[index] = float(value)


def read_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Return the 2-norm of each tensor. It is infinite if the squares overflow."""
    if len(tensors) == 1:
        return [norms(tensors)[0].item()]
    read = BatchedRead()
    sizes = read.norms(tensors)
    read.complete()
    return sizes


def rescale_inf_norms(found: list[float], tensors: Sequence[Tensor]) -> None:
    """Recompute, in place, each norm in `found` that is infinite only because its squares overflowed.

    The tensor is divided by its largest magnitude first, so only one that holds an Inf keeps an infinite
    norm.
    """
    if math.inf not in found:
        return
    infinite = [index for index, norm in enumerate(found) if norm == math.inf]
    read = BatchedRead()
    peaks = [tensors[index].abs().amax() for index in infinite]
    sizes = read.scalars(peaks)
    scaled_norms = read.scalars(
        [norms([tensors[index] / peak])[0] for index, peak in zip(infinite, peaks, strict=True)]
    )
    read.complete()
    for index, size, scaled_norm in zip(infinite, sizes, scaled_norms, strict=True):
        if math.isfinite(size):
            found[index] = min(size * scaled_norm, torch.finfo(torch.float64).max)
