"""A summary of which elements of a tensor are bad, small enough to keep when the tensor is not."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from whynan.results.finding import Samples
from whynan.values import Index, first_index

GRID_ROWS, GRID_COLUMNS = 16, 48


@dataclass(frozen=True)
class BadElements:
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    index: Index
    """That of the first bad element."""
    first: float | complex
    grid: tuple[str, ...]
    """A coarse map, with the first dimension down and the rest across. '#' is a cell with a bad element."""
    samples: Samples | None

    @classmethod
    def of(cls, bad: Tensor, first: Tensor, samples: Samples | None = None) -> BadElements:
        """Summarize the mask `bad`, given the first of the elements that it marks."""
        count, index = int(bad.count_nonzero()), first_index(bad)
        return cls(count, tuple(bad.shape), first.dtype, index, first.item(), _grid(bad), samples)


def _grid(bad: Tensor) -> tuple[str, ...]:
    table = bad.reshape(len(bad) if bad.dim() > 1 else 1, -1)
    bands = torch.stack([band.any(0) for band in table.tensor_split(min(GRID_ROWS, len(table)))])
    columns = bands.tensor_split(min(GRID_COLUMNS, table.shape[1]), dim=1)
    cells = torch.stack([column.any(1) for column in columns], dim=1).tolist()
    return tuple("".join("#" if cell else "." for cell in row) for row in cells)
