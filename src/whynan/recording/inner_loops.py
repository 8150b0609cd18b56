"""The losses of the backward passes within one step: an inner loop can diverge before the step ends."""

from __future__ import annotations

from types import CodeType, FrameType

import torch
from torch import Tensor

from whynan.batched_read import BatchedRead
from whynan.frames import place_at
from whynan.results.history import MAX_POINTS, InnerLoop, Series
from whynan.torch_internals.dispatch import untraced

MAX_LINES = 8


class InnerLoops:
    """The latest step's losses, by the line that called backward. They stay on their devices until read."""

    def __init__(self) -> None:
        self._step = 0
        self._by_line: dict[tuple[CodeType, int] | None, dict[int, Tensor]] = {}

    def note(self, step: int, frame: FrameType | None, loss: Tensor) -> None:
        """Add a loss. When full, drop the line with the fewest losses, or thin out the older losses."""
        if step != self._step:
            self._step, self._by_line = step, {}
        line = None if frame is None else (frame.f_code, frame.f_lasti)
        if line not in self._by_line and len(self._by_line) == MAX_LINES:
            del self._by_line[min(self._by_line, key=lambda each: len(self._by_line[each]))]
        losses = self._by_line.setdefault(line, {})
        if len(losses) == MAX_POINTS:
            for count in list(losses)[1 : 3 * MAX_POINTS // 4 : 2]:
                del losses[count]
        losses[next(reversed(losses), -1) + 1] = loss

    def loops(self, *, in_lbfgs: bool) -> tuple[InnerLoop, ...]:
        """Return the losses of each line that called backward more than twice."""
        repeated = {line: dict(losses) for line, losses in list(self._by_line.items()) if len(losses) > 2}
        with untraced(), torch.no_grad():
            read = BatchedRead()
            values = [read.scalars(list(losses.values())) for losses in repeated.values()]
            read.complete()
        return tuple(
            InnerLoop(
                step=self._step,
                place=None if line is None else place_at(*line),
                losses=Series(quantity="loss", steps=tuple(losses), values=tuple(found)),
                in_lbfgs=in_lbfgs,
            )
            for (line, losses), found in zip(repeated.items(), values, strict=True)
        )
