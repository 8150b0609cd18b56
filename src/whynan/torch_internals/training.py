"""Reading, hooking and rewinding a training step's state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from whynan.torch_internals.patching import Function

_HOOK_KEY: Any = "whynan"


def is_constructed(module: nn.Module) -> bool:
    """Return whether `Module.__init__` has run, without waking a `__getattr__`."""
    return "_modules" in vars(module)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's live table of buffers, which is far quicker to read than `named_buffers`."""
    return module._buffers


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Run `copy_` on each pair, in one kernel where the device has one."""
    torch._foreach_copy_(targets, sources)


def save_scaler(scaler: GradScaler) -> Callable[[], None]:
    """Return a function that puts the scaler back as it is now, even from the middle of a step."""
    saved = copy.deepcopy((scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states))

    def restore() -> None:
        scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states = saved

    return restore


def add_step_hooks(optimizer: Optimizer | None, before: Function, after: Function) -> None:
    """Register step hooks on one optimizer, or with None on all of them.

    The key is always the same. With a new handle for each step, a compiled optimizer would compile again.
    """
    for hooks, hook in zip(_step_hooks(optimizer), (before, after), strict=True):
        hooks[_HOOK_KEY] = hook


def remove_step_hooks(optimizer: Optimizer | None) -> None:
    for hooks in _step_hooks(optimizer):
        hooks.pop(_HOOK_KEY, None)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return _HOOK_KEY in optimizer._optimizer_step_pre_hooks


def _step_hooks(optimizer: Optimizer | None) -> tuple[Any, Any]:
    if optimizer is None:
        return _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
