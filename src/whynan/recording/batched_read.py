"""Compute many magnitudes on their devices, and read them with one sync."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from whynan.torch_internals.tensors import norms, number_in

_CPU, _META = torch.device("cpu"), torch.device("meta")


class BatchedRead:
    """Deferred `.item()` calls. Use it with gradients disabled.

    `scalars` and `norms` each return a list, which `complete` fills in. What is on the CPU is read at once.
    """

    def __init__(self) -> None:
        self._waiting: dict[torch.device, list[tuple[Tensor, list[float], int]]] = defaultdict(list)

    def scalars(self, tensors: Sequence[Tensor]) -> list[float]:
        results = [0.0] * len(tensors)
        for index, tensor in enumerate(tensors):
            if tensor.is_cpu:
                results[index] = float(number_in(tensor))
            else:
                scalar = tensor.reshape(()) if tensor.ndim else tensor
                self._waiting[tensor.device].append((scalar, results, index))
        return results

    def norms(self, tensors: Sequence[Tensor]) -> list[float]:
        results = [0.0] * len(tensors)
        kinds = defaultdict(list)
        for index, tensor in enumerate(tensors):
            kinds[tensor.device, tensor.dtype].append(index)
        for (device, _), indices in kinds.items():
            sizes = () if device == _META else norms([tensors[index] for index in indices])
            if device == _CPU:
                for index, size in zip(indices, sizes, strict=True):
                    results[index] = number_in(size)
            elif sizes:
                self._waiting[device] += zip(sizes, itertools.repeat(results), indices)
        return results

    def complete(self) -> None:
        if not (groups := [entries for device, entries in self._waiting.items() if device.type != "meta"]):
            return
        vectors = [torch.stack([tensor for tensor, _, _ in entries]) for entries in groups]
        first = vectors[0]
        joined = torch.cat([vector.to(first.device) for vector in vectors]) if len(vectors) > 1 else first
        for (_, results, index), value in zip(itertools.chain(*groups), joined.tolist(), strict=True):
            results[index] = float(value)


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
