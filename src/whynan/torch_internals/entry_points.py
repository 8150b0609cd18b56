"""Recognising the private functions through which module calls and optimizer steps pass."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

import torch

_STEP_CODE = next(
    constant
    for constant in torch.optim.Optimizer.profile_hook_step.__code__.co_consts
    if getattr(constant, "co_name", None) == "wrapper"
)
"""The code of the frame that surrounds every optimizer step and runs its hooks."""
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
"""The names under which wrappers keep the user's module."""


def is_module_call(code: CodeType) -> bool:
    """Return whether this is torch's own code between `module(x)` and its `forward`."""
    return code.co_name.endswith("_call_impl")


def optimizer_depth() -> int:
    """Return how many calls of an optimizer's `step` surround the caller.

    Counting in the step hooks would go wrong, because an exception skips the post-hook.
    """
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        depth += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return depth
