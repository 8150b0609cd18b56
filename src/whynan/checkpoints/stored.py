"""Tensors that are still in their file."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

Shape = tuple[int, ...]

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
CHECKSUM_WINDOW = 1 << 22


class Unreadable(Exception):
    """A file is foreign or damaged. The message is a clause that says how."""


@dataclass(frozen=True)
class Extent:
    """A run of bytes in a file, or in memory."""

    source: Path | bytes
    start: int
    length: int
    checksum: int = 0
    """Its CRC-32, or 0 if the file records none."""

    def window(self, start: int, length: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """Map some of the bytes, read-only. They leave memory when the result is dropped."""
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, np.uint8, length, self.start + start)
        return np.memmap(self.source, np.uint8, "r", self.start + start, (length,))

    def is_intact(self) -> bool:
        if not self.checksum:
            return True
        found = 0
        for start in range(0, self.length, CHECKSUM_WINDOW):
            found = zlib.crc32(self.window(start, min(CHECKSUM_WINDOW, self.length - start)).data, found)
        return found == self.checksum


@dataclass(frozen=True)
class Piece:
    """A strided view of an extent. Its offset and strides count elements."""

    extent: Extent
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    corner: Shape | None = None
    """The index of its first element in the whole tensor, or None if its elements have other indices."""

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 0 for n in (*self.shape, *self.strides, self.offset)):
            raise Unreadable("a tensor has an impossible shape")
        if self.span and (self.offset + self.span) * self.dtype.itemsize > self.extent.length:
            raise Unreadable("a tensor is larger than the data that was saved for it")

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of one piece, or of one for each shard. Tied weights are equal."""

    dtype: torch.dtype
    shape: Shape
    pieces: tuple[Piece, ...]
    is_parameter: bool = field(default=False, compare=False)
    """True where the file says so. A state dict does not."""

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def dense(
    extent: Extent, dtype: torch.dtype, shape: Shape, strides: Shape | None = None, offset: int = 0
) -> StoredTensor:
    """Return a tensor of one piece, which is contiguous unless `strides` are given."""
    if strides is None:
        strides = torch.empty(shape, device="meta").stride()
    return StoredTensor(dtype, shape, (Piece(extent, dtype, shape, strides, offset, (0,) * len(shape)),))


class StateDict(dict[Any, Any]):
    """A dict that is known to hold a model's weights and buffers, in the model's order."""


class SortedStateDict(StateDict):
    """One from a format that does not keep the order."""


class PickledModule(StateDict):
    """A whole module's parameters, buffers, submodules and other attributes."""
