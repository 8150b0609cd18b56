"""Gathering many magnitudes on their devices, and bringing them to Python in one transfer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from whynan.torch_internals.measuring import norms


class Transfer:
    """Each request returns a list, which `complete` fills. Call it with gradients disabled."""

    def __init__(self) -> None:
        self._vectors: list[Tensor] = []
        self._slots: list[tuple[list[float], list[int]]] = []

    def scalars(self, tensors: Sequence[Tensor]) -> list[float]:
        return self._request([t.reshape(()) if t.ndim else t for t in tensors], as_norms=False)

    def norms(self, tensors: Sequence[Tensor]) -> list[float]:
        return self._request(tensors, as_norms=True)

    def _request(self, tensors: Sequence[Tensor], as_norms: bool) -> list[float]:
        if not tensors:
            return []
        results = [0.0] * len(tensors)
        kinds = defaultdict(list)
        for index, tensor in enumerate(tensors):
            kinds[tensor.device, tensor.dtype].append(index)
        for (device, _), indices in kinds.items():
            if device.type != "meta":
                alike = [tensors[index] for index in indices]
                self._vectors.append(torch.stack(list(norms(alike)) if as_norms else alike))
                self._slots.append((results, indices))
        return results

    def complete(self) -> None:
        if not self._vectors:
            return
        # Moving a CPU vector to an accelerator would wait for it, so each side is gathered apart.
        values = {}
        for on_cpu in {vector.is_cpu for vector in self._vectors}:
            vectors = [vector for vector in self._vectors if vector.is_cpu == on_cpu]
            vectors = vectors if on_cpu else [vector.to(vectors[0].device) for vector in vectors]
            values[on_cpu] = iter(torch.cat(vectors).tolist())
        for vector, (results, indices) in zip(self._vectors, self._slots, strict=True):
            source = values[vector.is_cpu]
            for index in indices:
                results[index] = float(next(source))


def mend_overflows(found: list[float], tensors: Sequence[Tensor]) -> None:
    """Redo each norm that is infinite, so that it stays so only if its tensor is not finite."""
    suspects = [index for index, norm in enumerate(found) if norm == math.inf]
    if not suspects:
        return
    transfer = Transfer()
    peaks = [tensors[index].abs().amax() for index in suspects]
    sizes = transfer.scalars(peaks)
    shares = transfer.scalars(
        [norms([tensors[index] / peak])[0] for index, peak in zip(suspects, peaks, strict=True)]
    )
    transfer.complete()
    for index, size, share in zip(suspects, sizes, shares, strict=True):
        if math.isfinite(size):
            found[index] = min(size * share, torch.finfo(torch.float64).max)
