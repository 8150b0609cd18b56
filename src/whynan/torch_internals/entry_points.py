"""Recognising the private functions through which module calls and optimizer steps pass."""

from __future__ import annotations

import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from whynan.torch_internals.patching import Function

_TORCH_STEP_CODE = next(
    constant
    for constant in torch.optim.Optimizer.profile_hook_step.__code__.co_consts
    if getattr(constant, "co_name", None) == "wrapper"
)
"""The code of the frame that surrounds every optimizer step and runs its hooks."""
STEP_BODY = "func"
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
"""The names under which wrappers keep the user's module."""


def is_module_call(code: CodeType) -> bool:
    """Return whether this is torch's own code between `module(x)` and its `forward`."""
    return code.co_name.endswith("_call_impl")


def with_step_hooks(func: Function, before: Function, after: Function) -> Function:
    """Do for an optimizer that torch never initialized what torch does for the others: run step hooks."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = before(args[0], args, kwargs) or (args, kwargs)
        result = func(*args, **kwargs)
        after(args[0], args, kwargs)
        return result

    return wrapper


_OWN_STEP_CODE = with_step_hooks(print, print, print).__code__


def step_frame() -> FrameType:
    """Return the frame that surrounds the innermost optimizer step.

    Its variable STEP_BODY does the update.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_code in (_TORCH_STEP_CODE, _OWN_STEP_CODE))


def optimizer_depth() -> int:
    """Return how many calls of an optimizer's `step` surround the caller.

    Counting in the step hooks would go wrong, because an exception skips the post-hook.
    """
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        depth += frame.f_code is _TORCH_STEP_CODE or frame.f_code is _OWN_STEP_CODE
        frame = frame.f_back
    return depth
