"""Record a program that has no optimizer, and updates its weights by hand: `w -= lr * w.grad`."""

from __future__ import annotations

import threading
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from whynan.batched_read import BatchedRead
from whynan.events.listener import Backward, Update
from whynan.recording.recorder import Recorder
from whynan.torch_internals.autograd import leaves_behind
from whynan.values import floats

MAX_IDLE_PASSES = 64
"""A program whose leaf tensors stay unchanged for this many backward passes is not training."""


class ByHand:
    """Stands in for the optimizer. Its parameters are the leaves of the graph."""

    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        self.state: dict[Tensor, Any] = {}
        self.param_groups: list[dict[str, list[Tensor]]] = [{"params": []}]

    def find_parameters(self, backward: Backward) -> bool:
        """Take the tensors that a pass is computing gradients for. Return whether they are the same again."""
        roots = [root for root in backward.roots if getattr(root, "grad_fn", None) is not None]
        asked = [each for each in backward.inputs if isinstance(each, Tensor) and each.is_leaf]
        before, found = self.param_groups[0]["params"], asked or leaves_behind(roots)[::-1]
        self.param_groups[0]["params"] = found
        return list(map(id, before)) == list(map(id, found))


class RecordingByHand(ByHand):
    """Under the tracer, a step is a backward pass after which the graph's leaves changed."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._last_norms: list[float] = []
        self._idle_passes = 0
        self._thread: int | None = None
        """The thread of the first backward pass, which is the only one that is followed."""

    def before_backward(self, backward: Backward) -> None:
        self._thread = self._thread or threading.get_ident()
        if self._idle_passes > MAX_IDLE_PASSES or self._thread != threading.get_ident():
            return
        if self._leaf_norms() != self._last_norms:
            self._recorder.after_update(self._update())
            self._idle_passes = 0
        self._idle_passes += 1
        self._recorder.before_backward(backward)
        if self._recorder.steps.finished < 2:  # A graph is too large to walk in every step.
            self.find_parameters(backward)

    def after_backward(self) -> None:
        if self._thread != threading.get_ident():
            return
        if self._idle_passes > MAX_IDLE_PASSES:
            self.param_groups[0]["params"] = []
            return
        self._recorder.read(self._update())
        self._last_norms = self._leaf_norms()

    def _update(self) -> Update:
        return Update(optimizer=cast(Optimizer, self))

    def _leaf_norms(self) -> list[float]:
        read = BatchedRead()
        with torch.no_grad():
            sizes = read.norms([v for v in map(floats, self.param_groups[0]["params"]) if v is not None])
            read.complete()
        return sizes
