"""Reading and rewinding the state of modules, gradient scalers and compiled functions."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from whynan.torch_internals.patching import Function, Patches


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers, which is far quicker to read than `named_buffers`."""
    return module._buffers


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one kernel where the device has one."""
    torch._foreach_copy_(targets, sources)


def save_scaler(scaler: GradScaler) -> Callable[[], None]:
    """A function that puts the scaler back as it is now, even from the middle of a step."""
    saved = copy.deepcopy((scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states))

    def restore() -> None:
        scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states = saved

    return restore


def on_compiled_call(patches: Patches, notice: Callable[[], None]) -> None:
    """Call `notice` whenever a function made by `torch.compile` is entered, whatever the stance."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if not hasattr(frames, "_callback_from_stance"):
        return

    def wrap(original: Function) -> Function:
        def callback_from_stance(callback: Any) -> Any:
            if callback:  # None for a function that is merely excluded from compilation
                notice()
            return original(callback)

        return callback_from_stance

    patches.wrap(frames, "_callback_from_stance", wrap)
