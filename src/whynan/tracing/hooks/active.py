"""How a hook finds the tracing that it serves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from whynan.torch_internals.dispatch import innermost_mode
from whynan.torch_internals.patching import Function, Wrap
from whynan.tracing.mode import TracingMode


def active_mode() -> TracingMode | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    mode: TracingMode | None = innermost_mode()
    return None if mode is None or mode.tracer.closed else mode


def while_tracing(hook: Callable[..., Any]) -> Wrap:
    """Turn `hook(mode, original, *args, **kwargs)` into a wrapper that untraced threads pass through."""

    @functools.wraps(hook)
    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            mode = active_mode()
            return original(*args, **kwargs) if mode is None else hook(mode, original, *args, **kwargs)

        return wrapper

    return make_wrapper
