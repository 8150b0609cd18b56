"""Models: looking inside their wrappers, and naming what they hold."""

from __future__ import annotations

from torch import nn

from whynan.torch_internals.entry_points import WRAPPER_ATTRIBUTES


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside DDP, DataParallel and compile wrappers."""
    children = dict(module.named_children())
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if parallel else WRAPPER_ATTRIBUTES:
        if name in children:
            return unwrapped(children[name])
    return module


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)
