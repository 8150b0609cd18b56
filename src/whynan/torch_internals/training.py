"""Reading, hooking and rewinding a training step's state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from whynan.torch_internals.entry_points import with_step_hooks
from whynan.torch_internals.patching import Function

_HOOK_KEY: Any = "whynan"


def is_constructed(module: nn.Module) -> bool:
    """Return whether `Module.__init__` has run, without waking a `__getattr__`."""
    return "_modules" in vars(module)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's live table of buffers, which is far quicker to read than `named_buffers`."""
    return module._buffers


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def autocast_dtypes() -> list[tuple[str, torch.dtype]]:
    """Return each type of device for which autocast is on, with its dtype."""
    # The quick test leaves MPS out.
    devices = torch._C._autocast_supported_devices() if torch._C._is_any_autocast_enabled() else ("mps",)
    return [
        (device, torch.get_autocast_dtype(device)) for device in devices if torch.is_autocast_enabled(device)
    ]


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
    if optimizer is not None and not _runs_hooks(optimizer):
        step, own = optimizer.step, vars(optimizer).get("step")
        hooked = with_step_hooks(lambda _, /, *args, **kwargs: step(*args, **kwargs), before, after)
        vars(hooked).update(vars(own) if own else {}, whynan_replaces=own)  # A scheduler marks its wrapper.
        vars(optimizer)["step"] = MethodType(hooked, optimizer)
        return
    for hooks, hook in zip(_step_hooks(optimizer), (before, after), strict=True):
        hooks[_HOOK_KEY] = hook


def remove_step_hooks(optimizer: Optimizer | None) -> None:
    if optimizer is None or _runs_hooks(optimizer):
        for hooks in _step_hooks(optimizer):
            hooks.pop(_HOOK_KEY, None)
    elif isinstance(step := vars(optimizer).get("step"), MethodType) and hasattr(step, "whynan_replaces"):
        if step.whynan_replaces is None:
            del vars(optimizer)["step"]
        else:
            vars(optimizer)["step"] = step.whynan_replaces


def _runs_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper, such as Lookahead, that never called `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and "_zero_grad_profile_name" in vars(optimizer)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return _HOOK_KEY in optimizer._optimizer_step_pre_hooks


def _step_hooks(optimizer: Optimizer | None) -> tuple[Any, Any]:
    if optimizer is None:
        return _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def is_persistent(model: nn.Module, buffer: Tensor) -> bool:
    """Return whether a model's state dict has the buffer whose memory `buffer` is in."""
    left_out = (
        m._buffers.get(name) for m in nn.Module.modules(model) for name in m._non_persistent_buffers_set
    )
    readable = (each for each in left_out if type(each) is Tensor and each.layout == torch.strided)
    return not any(each.untyped_storage() is buffer.untyped_storage() for each in readable)
