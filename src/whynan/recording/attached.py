"""Driving a recorder from hooks, for a traced program whose models and optimizers are not known."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from whynan.recording.by_hand import ByHand
from whynan.recording.recorder import Recorder
from whynan.torch_internals.autograd import is_transformed, wrap_engine
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.hooks.active import active_mode, while_tracing
from whynan.tracing.hooks.optimizers import has_closure
from whynan.tracing.mode import TracingMode, optimizer_depth

_TASK = "record the history"


@contextlib.contextmanager
def attached(recorder: Recorder) -> Iterator[None]:
    """Show `recorder` every backward pass and optimizer step that is traced."""
    hooks, patches = _Hooks(recorder), Patches()
    try:
        wrap_engine(patches, while_tracing(hooks.backward))
        patches.wrap(Optimizer, "__init__", while_tracing(hooks.create))
        patches.wrap(torch.amp.GradScaler, "scale", while_tracing(hooks.scale))
        patches.wrap(torch.amp.GradScaler, "update", while_tracing(hooks.update_scale))
        with (
            register_optimizer_step_pre_hook(hooks.before_step),
            register_optimizer_step_post_hook(hooks.after_step),
        ):
            yield
    finally:
        patches.undo()


class _Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._scale: float | None = None
        self._by_hand: ByHand | None = ByHand(recorder.understudy())

    def create(
        self, mode: TracingMode, create: Function, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        create(optimizer, *args, **kwargs)
        self._by_hand = None
        with mode.tracer.guarded(_TASK):
            self._recorder.note_creation(optimizer)

    def scale(self, mode: TracingMode, scale: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        with mode.tracer.guarded(_TASK):
            self._scale = scaler.get_scale()
        return scaled

    def update_scale(self, mode: TracingMode, update: Function, *args: Any, **kwargs: Any) -> Any:
        self._scale = None
        self._recorder.forget()  # the losses of a step that the scaler skipped
        return update(*args, **kwargs)

    def backward(self, mode: TracingMode, run: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if mode.backward is not None:
            return run(roots, *args, **kwargs)
        losses, by_hand = [root for root in roots if isinstance(root, Tensor)], self._by_hand
        if not kwargs.get("accumulate_grad", True):
            with mode.tracer.guarded(_TASK):
                if _may_be_an_update(*args[2:4]):
                    self._recorder.before_grad(losses)
            return run(roots, *args, **kwargs)
        with mode.tracer.guarded(_TASK):
            self._recorder.before_backward(losses, self._scale)
            if by_hand:
                by_hand.before_backward(losses)
        result = run(roots, *args, **kwargs)
        if by_hand:
            with mode.tracer.guarded(_TASK):
                by_hand.after_backward()
        return result

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not has_closure(args, kwargs):
            self._record(optimizer)

    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if has_closure(args, kwargs):  # only now are there gradients
            self._record(optimizer)

    def _record(self, optimizer: Optimizer) -> None:
        if (mode := active_mode()) is None or optimizer_depth() > 1:
            return
        self._by_hand = None
        with mode.tracer.guarded(_TASK):
            if not self._recorder.read(optimizer).gradients_finite and self._scale is not None:
                self._recorder.forget()  # a fused optimizer is about to skip this step
            self._recorder.keep()


def _may_be_an_update(create_graph: bool, inputs: tuple[Any, ...]) -> bool:
    """Ever higher derivatives at the same leaves may grow too, and are no descent."""
    if is_transformed():
        return False
    return not (create_graph and all(getattr(each, "is_leaf", True) for each in inputs))
