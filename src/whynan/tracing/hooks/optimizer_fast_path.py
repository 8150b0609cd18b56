"""Running an update by SGD, Adam or AdamW untraced, where its operands prove that it will stay finite.

An update is many small ops, and scanning each of them is much of the cost of tracing on a CPU.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.evidence import Write
from whynan.ops.traits import pseudo_op
from whynan.torch_internals.dispatch import has_other_modes, untraced
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.torch_internals.tensors import is_plain, version
from whynan.tracing.thread import TracedThread, while_tracing

_STEP = pseudo_op("step")
_SMALLEST_EPSILON = 1e-16
_LARGEST_SETTING = 10.0
_WIDE = (torch.float32, torch.float64)


def install(patches: Patches) -> None:
    patches.wrap(Patch.SGD, _update)
    patches.wrap(Patch.ADAM, _update)


@while_tracing
def _update(thread: TracedThread, update: Function, *lists: list[Any], **settings: Any) -> Any:
    """Update one parameter group. `lists` are the weights, their gradients and each kind of state."""
    is_safe = False
    with thread.tracer.own_work("look at an optimizer step"):
        is_safe = (
            len(lists) > 2 and _are_ordinary_settings(settings) and _are_ordinary_operands(thread, lists)
        )
        if is_safe:
            _note_as_one_op(thread, [*lists[0], *leaves(lists[2:])])
    if not is_safe or has_other_modes():
        return update(*lists, **settings)
    with untraced():
        return update(*lists, **settings)


def _are_ordinary_settings(settings: dict[str, Any]) -> bool:
    if settings.get("differentiable") or settings.get("grad_scale") is not None:
        return False
    decays = [settings.get(name, 0) for name in ("momentum", "dampening", "beta1", "beta2")]
    sizes = [settings.get(name, 1) for name in ("lr", "weight_decay", "eps")]
    return (
        all(isinstance(number, int | float) for number in (*decays, *sizes))
        and all(0 <= decay < 1 for decay in decays)
        and all(0 <= size <= _LARGEST_SETTING for size in sizes)
        and settings.get("eps", 1) >= _SMALLEST_EPSILON
    )


def _are_ordinary_operands(thread: TracedThread, lists: tuple[list[Any], ...]) -> bool:
    """Return whether weights and gradients are below 1e12, where an update cannot overflow or divide by 0.

    The state is not scanned, so it must have been written under the tracer and have no label.
    """
    labels, operands, states = thread.tracer.labels, [*lists[0], *lists[1]], list(leaves(lists[2:]))
    return (
        all(is_plain(tensor) and tensor.is_cpu and tensor.dtype in _WIDE for tensor in operands)
        and all(is_plain(state) and state.untyped_storage() in labels.writes for state in states)
        and not labels.any_labelled([*operands, *states])
        and all(map(_is_moderate, operands))
    )


def _is_moderate(tensor: Tensor) -> bool:
    flat = tensor.data.reshape(-1)
    return flat.dot(flat).item() < 1e24


def _note_as_one_op(thread: TracedThread, written: list[Tensor]) -> None:
    site, tracer = thread.site(_STEP, sys._getframe()), thread.tracer
    for tensor in written:
        tracer.labels.note_write(tensor, Write(site, version(tensor)))
    tracer.tape.add(Call(site, (), {}, tuple(tensor.data for tensor in written), None, tracer.tape.overhead))
