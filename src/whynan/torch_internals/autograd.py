"""The autograd engine: which node is running, what it saved, and where a backward pass starts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from whynan.torch_internals.patching import Patches, Wrap

current_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
"""How many nodes this thread has made."""

ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
"""The innermost Python frame while the engine runs its own formulas."""

OVERWRITE_MESSAGE = "modified by an inplace operation"
"""Part of the engine's error for a saved tensor that was written since."""


def is_transformed() -> bool:
    """Whether a torch.func transform is running, whose tensors cannot be used once it returns."""
    return torch._C._are_functorch_transforms_active()


def node_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def wrap_engine(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap what both `backward` and `grad` call, however they were imported.

    Its arguments are (roots, root gradients, retain_graph, create_graph, inputs, ..., accumulate_grad=).
    """
    patches.wrap(torch.autograd, "_engine_run_backward", make_wrapper)


def wrap_custom_node_creation(patches: Patches, make_wrapper: Wrap) -> None:
    """Wrap the `__init__` of the node (the `ctx`) that each call of a custom Function makes."""
    patches.wrap(torch.autograd.function.BackwardCFunction, "__init__", make_wrapper)


def nodes_behind(roots: Iterable[Any]) -> Iterator[Any]:
    """Every node of the graph behind tensors or gradient edges."""
    waiting: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def leaves_behind(roots: Iterable[Any]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `roots` adds to."""
    return [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]


def saved_tensors(node: Any) -> Iterator[tuple[str, Tensor]]:
    """What a node saved, by argument name."""
    for name in _saved_names(node):
        try:
            yield from ((name, tensor) for tensor in _peek(node, name) if isinstance(tensor, Tensor))
        except RuntimeError:  # already freed
            continue


def _saved_names(node: Any) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]


def _peek(node: Any, name: str) -> list[Any]:
    """Unpack hooks are not run where torch lets us see them (after 2.9): checkpointing counts their calls."""
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        return tree_leaves(_unpack(node, name))
    saved = tree_leaves(getattr(node, f"_raw_saved_{name}"))
    return [one.data for one in saved if one is not None and one.unpack_hook is None]


def _unpack(node: Any, name: str) -> Any:
    return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}")


def overwritten_tensors(node: Any) -> Iterator[tuple[Tensor | None, str]]:
    """The saved tensors that fail autograd's version check, with the message. Torch 2.9 gives no tensor."""
    for name in _saved_names(node):
        tensors: list[Any] = [None]
        try:
            if tensors := _peek(node, name):
                _unpack(node, name)
        except RuntimeError as error:
            yield from ((tensor, str(error)) for tensor in tensors)
