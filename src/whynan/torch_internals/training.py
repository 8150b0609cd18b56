"""Reading, hooking and rewinding a training step's state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.torch_internals.patching import Function

_HOOK_KEY: Any = "whynan"


def is_constructed(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run, without waking a `__getattr__`."""
    return "_modules" in vars(module)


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


def add_step_hooks(optimizer: Optimizer, before: Function, after: Function) -> None:
    """Always under the same key: a compiled optimizer would compile again for each new handle."""
    optimizer._optimizer_step_pre_hooks[_HOOK_KEY] = before
    optimizer._optimizer_step_post_hooks[_HOOK_KEY] = after


def remove_step_hooks(optimizer: Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks.pop(_HOOK_KEY, None)
    optimizer._optimizer_step_post_hooks.pop(_HOOK_KEY, None)
