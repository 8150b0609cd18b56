"""Recording a program that has no optimizer, and updates its weights by hand: `w -= rate * w.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from whynan.recording.batched_read import BatchedRead
from whynan.recording.recorder import Recorder
from whynan.torch_internals.autograd import leaves_behind
from whynan.torch_internals.measuring import local_values

MAX_IDLE_PASSES = 64
"""A program whose leaves stay as they are for so many backward passes is not training."""


class ByHand:
    """Stands in for the optimizer. A step is a backward pass after which the graph's leaves changed."""

    def __init__(self, recorder: Recorder) -> None:
        self.defaults: dict[str, Any] = {}
        self.param_groups: list[dict[str, list[Tensor]]] = [{"params": []}]
        self._recorder = recorder
        self._sizes: list[float] = []
        self._idle_passes = 0

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._idle_passes > MAX_IDLE_PASSES:
            return
        if self._measure() != self._sizes:
            self._recorder.keep()
            self._idle_passes = 0
        self._idle_passes += 1
        self._recorder.before_backward(roots)
        if self._recorder.step < 2:  # a graph is too large to walk in every step
            leaves = leaves_behind(root for root in roots if root.grad_fn is not None)
            self.param_groups[0]["params"] = leaves[::-1]

    def after_backward(self) -> None:
        if self._idle_passes > MAX_IDLE_PASSES:
            self.param_groups[0]["params"] = []
            return
        self._recorder.read(cast(Optimizer, self))
        self._sizes = self._measure()

    def _measure(self) -> list[float]:
        read = BatchedRead()
        with torch.no_grad():
            sizes = read.norms([local_values(leaf) for leaf in self.param_groups[0]["params"]])
            read.complete()
        return sizes
