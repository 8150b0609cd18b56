"""What an accelerator can do, and what state it is in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from whynan import faults

_accelerator = torch._C._accelerator_getAccelerator


def is_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph, which a read of any value would spoil."""
    if (device := _accelerator()) is None:
        return False
    module = torch.get_device_module(device.type)
    # The question alone would start CUDA, after which a forked worker could not use it.
    is_started = hasattr(module, "is_current_stream_capturing") and module.is_initialized()
    return is_started and bool(module.is_current_stream_capturing())


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except faults.ours(TypeError, RuntimeError):
        return False
    return True


def asserts_in_kernels(device: torch.device) -> bool:
    """Return whether a kernel that refuses its values stops the device. The CPU raises, and MPS goes on."""
    return device.type not in ("cpu", "mps", "meta")


def is_device_assert(error: BaseException | None) -> TypeGuard[RuntimeError]:
    """Return whether this is the error that every call gives once a kernel's assert has failed."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make an accelerator the current one for the length of a block."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def waiting_for_the_host(copy: Callable[..., Tensor], source_at: int) -> Callable[..., Tensor]:
    """Wrap an op that copies its argument number `source_at`, so that a copy to the host has landed."""

    def run(*args: Any, **kwargs: Any) -> Tensor:
        result = copy(*args, **kwargs)
        if kwargs.get("non_blocking") or (len(args) > 2 and args[2]):
            source = args[source_at]
            if result.is_cpu and isinstance(source, Tensor) and not (source.is_cpu or is_capturing()):
                torch.accelerator.synchronize(source.device)
        return result

    return run
