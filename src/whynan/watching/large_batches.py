"""Keeping a large batch on the host by reference, once the loop has shown that it does not write to it.

A copy of 256 images takes a tenth of a second, while the GPU waits. Torch's copy-on-write would not do: it
moves the program's tensor to new memory, and refuses pinned and shared memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.torch_internals.tensors import is_dense, is_mapped, readable, version
from whynan.values import spread_sample
from whynan.watching import batch_copies

MIN_BYTES = 4 << 20
COPIED_STEPS = 2
SAMPLED_ELEMENTS = 1024
LOST_BATCH = "The step wrote to a large batch that earlier steps had left alone, so whynan had kept no copy"


class _Mark(NamedTuple):
    """How a tensor was when it was fetched. The sample shows a write through `.data` or NumPy."""

    tensor: Tensor
    version: int | None
    elements: int
    sample: Tensor

    @classmethod
    def of(cls, tensor: Tensor, count: int) -> _Mark:
        return cls(tensor, version(tensor), count, _sample_of(tensor, count).clone())

    def has_changed(self) -> bool:
        if version(self.tensor) != self.version or not is_mapped(self.tensor):
            return True
        return not torch.equal(_sample_of(self.tensor, self.elements), self.sample)


class LargeBatches:
    """The first steps' batches are copied. Later ones are not, unless some step has written to its batch."""

    def __init__(self) -> None:
        self._steps = 0
        self._is_written_to = False
        self._marks: list[_Mark] = []

    def begin_step(self) -> None:
        self._steps += 1
        self._is_written_to |= any(mark.has_changed() for mark in self._marks)
        self._marks = []

    def keep(self, batch: Any) -> Any:
        """Return a batch that will stay as `batch` is now."""
        return batch_copies.keep(batch, None if self._is_written_to else self._shares)

    @property
    def is_shared(self) -> bool:
        """Whether this step has a tensor that is kept by reference."""
        return self._steps > COPIED_STEPS and bool(self._marks)

    def is_lost(self) -> bool:
        """Return whether this step has changed a tensor that was kept by reference."""
        return self.is_shared and any(mark.has_changed() for mark in self._marks)

    def _shares(self, tensor: Tensor) -> bool:
        is_ordinary = type(tensor) is Tensor and tensor.is_cpu and readable(tensor) is tensor
        if not is_ordinary or tensor.nbytes < MIN_BYTES or tensor.requires_grad or not is_dense(tensor):
            return False
        is_trusted = self._steps > COPIED_STEPS
        self._marks.append(_Mark.of(tensor, SAMPLED_ELEMENTS if is_trusted else tensor.numel()))
        return is_trusted


def _sample_of(tensor: Tensor, count: int) -> Tensor:
    """Return the bytes of some elements. Unlike the elements, they equal themselves if there is a NaN."""
    return spread_sample(tensor, count).contiguous().view(torch.uint8)
