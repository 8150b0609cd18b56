"""Recognise the processes that torch starts. Nothing here imports torch."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any


def spawned_function(process: Any) -> Callable[..., object] | None:
    """Return the user's function, if `torch.multiprocessing.spawn` is about to start `process`."""
    wrapper = getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    return process._args[0] if wrapper and getattr(process, "_target", None) is wrapper else None


def swap_spawned_function(process: Any, function: Callable[..., object]) -> None:
    process._args = (function, *process._args[1:])


def is_starting_loader_workers() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in frames)
