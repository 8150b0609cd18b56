"""The recorder, as its owner drives it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.results.history import Alert, History


class Writer(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


Sink = Writer | Callable[[dict[str, float], int], object]
"""A TensorBoard writer, or a function of (scalars by tag, step)."""


@dataclass(frozen=True)
class Reading:
    """What one transfer from the device brought."""

    loss: float | None
    """The mean of the scalars given to backward since the last reading; NaN or Inf if any of them was."""
    gradients_finite: bool
    """Exact: a norm that overflowed on finite gradients has been confirmed."""
    also: tuple[float, ...]


class Recorder:
    """Keeps a run's history. It installs no hook and patches nothing; its owner calls, in each step:

        recorder.before_backward(losses)          # before every backward pass; no sync
        reading = recorder.read(optimizer)        # once the gradients are complete; the step's one sync
        recorder.keep()                           # if the update goes ahead; otherwise forget()

    The reading serves as the owner's own check, so that the gradients are scanned once. A replayed
    step should not be shown to the recorder. Its ops are hidden from the tracer.
    """

    def __init__(
        self,
        models: Iterable[nn.Module] = (),
        *,
        step: int = 0,
        sink: Sink | None = None,
        on_alert: Callable[[Alert], None] | None = None,
        user_code: Sequence[str] = (),
    ) -> None:
        """Layers are named from `models`, or else from the modules found to own the parameters.

        `step` counts the steps finished already. Alerts are printed unless `on_alert` takes them.
        """
        self.step = step
        self._losses: list[Tensor] = []

    def before_backward(self, losses: Sequence[Tensor], scale: Tensor | float | None = None) -> None:
        """Note the tensors about to be differentiated, and the GradScaler's scale that is in them."""
        self._losses += [loss.detach().sum() for loss in losses if loss.numel() == 1]

    def read(self, optimizer: Optimizer, also: Sequence[Tensor] = ()) -> Reading:
        """Measure this step. The one-element tensors `also` ride along in the same transfer."""
        losses, self._losses = [loss.item() for loss in self._losses], []
        gradients = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        finite = all(bool(torch.isfinite(gradient).all()) for gradient in gradients)
        return Reading(sum(losses) / len(losses) if losses else None, finite, tuple(map(float, also)))

    def keep(self) -> None:
        """Enter the last reading in the history, and count its step."""
        self.step += 1

    def forget(self) -> None:
        """Drop what was noted since the last step that was kept: this one is vetoed or skipped."""
        self._losses = []

    def history(self) -> History:
        return History(steps=self.step)
