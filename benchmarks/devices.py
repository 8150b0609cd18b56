"""Running the benchmarks on an accelerator. The device "sim" is the simulator in tests/simulator."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def load(device: str) -> str:
    """Make a device available, and return its name. It serves as the `type` of a `--device` option."""
    if device == "sim":
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        importlib.import_module("simulator")
    return device


def move_scripts_to(device: str) -> None:
    """Have a script that was written for the CPU make its tensors on `device`, from now on.

    Its DataLoaders lose their workers, since a forked process cannot use the device.
    """
    if device == "cpu":
        return
    to_numpy, make_loader = torch.Tensor.numpy, DataLoader.__init__

    def numpy(tensor: torch.Tensor, **options: Any) -> object:
        return to_numpy(tensor, force=True)

    def without_workers(*args: Any, **kwargs: Any) -> None:
        make_loader(*args, **{name: value for name, value in kwargs.items() if name not in _WORKER_OPTIONS})

    torch.set_default_device(device)
    torch.from_numpy = torch.as_tensor
    torch.Tensor.numpy, DataLoader.__init__ = _as_torchs(numpy), _as_torchs(without_workers)


def _as_torchs(function: Any) -> Callable[..., Any]:
    """Return a function whose frames a debugger takes for torch's, and not for the script's."""
    return types.FunctionType(
        function.__code__, globals() | {"__name__": "torch", "__spec__": None}, closure=function.__closure__
    )
