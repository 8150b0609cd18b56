"""The private functions through which module calls, optimizer steps and data loading pass."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, worker

from whynan.torch_internals.patching import Patches, Wrap
from whynan.torch_internals.samplers import in_whole_data_set

OPTIMIZER_STEP_CODE = next(
    constant
    for constant in torch.optim.Optimizer.profile_hook_step.__code__.co_consts
    if getattr(constant, "co_name", None) == "wrapper"
)
"""The frame that surrounds every optimizer step and runs its hooks."""

WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
"""Names under which wrappers keep the user's module."""


def wrap_module_call(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap every module call. Hooks would turn off the transformer fast path."""
    patches.wrap(torch.nn.Module, "_call_impl", make_wrapper)


def is_module_call(code: CodeType) -> bool:
    """Whether this is torch's own code between `module(x)` and its `forward`."""
    return code.co_name.endswith("_call_impl")


def wrap_tensor_printing(patches: Patches, make_wrapper: Wrap) -> None:
    patches.wrap(torch._tensor_str, "_str", make_wrapper)


def wrap_fetch(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap `fetch(fetcher, indices)`, which calls the dataset and the collate function."""
    patches.wrap(fetch._MapDatasetFetcher, "fetch", make_wrapper)
    patches.wrap(fetch._IterableDatasetFetcher, "fetch", make_wrapper)


def fetched_indices(fetcher: Any, indices: Any) -> list[Any] | None:
    """The dataset index of each row of a fetched batch, where there are such."""
    has_rows = isinstance(fetcher, fetch._MapDatasetFetcher) and fetcher.auto_collation
    return in_whole_data_set(fetcher.dataset, list(indices)) if has_rows else None


def wrap_next_batch(patches: Patches, make_wrapper: Wrap) -> None:
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", make_wrapper)


def wrap_worker_start(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap the constructor that starts a DataLoader's worker processes."""
    patches.wrap(dataloader._MultiProcessingDataLoaderIter, "__init__", make_wrapper)


def swap_worker_loop(loop: Callable[..., None]) -> Callable[..., None]:
    """Make `loop` the main function of workers started from now on, and return the last one."""
    before: Callable[..., None] = worker._worker_loop
    worker._worker_loop = loop
    return before


run_worker_loop = worker._worker_loop


def wrap_stock_updates(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap the functions that do the arithmetic of SGD, Adam and AdamW, once for each parameter group."""
    for name in ("sgd", "adam"):
        patches.wrap(sys.modules[f"torch.optim.{name}"], name, make_wrapper)
