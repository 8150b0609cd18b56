"""Optimizer steps that are known beforehand to stay finite, so that their many small ops need no look."""

from __future__ import annotations

import sys

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from whynan.torch_internals.entry_points import has_step_hooks
from whynan.torch_internals.tensors import is_plain, version
from whynan.tracing.calls import Call
from whynan.tracing.evidence import Write
from whynan.tracing.mode import TracingMode
from whynan.tracing.ops import pseudo_op

_STEP = pseudo_op("step")
_SMALLEST_EPSILON = 1e-16
_LARGEST_SETTING = 10.0
_WIDE = (torch.float32, torch.float64)


def try_skimming(mode: TracingMode, optimizer: Optimizer) -> bool:
    """Whether the step that begins cannot fail. If so, its writes are noted as one op's.

    While weights and gradients are below 1e12, these optimizers neither overflow nor divide by 0.
    Their state must have been written under the tracer's eyes.
    """
    is_stock = type(optimizer) in (SGD, Adam, AdamW) and not has_step_hooks(optimizer)
    if not is_stock or not all(map(_is_tame, optimizer.param_groups)):
        return False
    ledger = mode.tracer.ledger
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    operands = [tensor for weight in weights for tensor in (weight, weight.grad)]
    states = [s for w in weights for s in optimizer.state.get(w, {}).values() if isinstance(s, Tensor)]
    if not all(is_plain(tensor) and tensor.is_cpu and tensor.dtype in _WIDE for tensor in operands):
        return False
    if not all(is_plain(state) and state.untyped_storage() in ledger.writes for state in states):
        return False
    if ledger.any_tainted([*operands, *states]) or not all(map(_is_moderate, operands)):
        return False
    site = mode.site(_STEP, sys._getframe())
    for written in (*weights, *states):
        ledger.note_write(written, Write(site, version(written)))
    tape = mode.tracer.tape
    tape.add(
        Call(site, (), {}, tuple(written.data for written in (*weights, *states)), None, tape.least_size)
    )
    return True


def _is_tame(group: dict[str, object]) -> bool:
    settings = [group["lr"], group["weight_decay"], group.get("momentum", 0), group.get("eps", 1)]
    numbers = [setting for setting in settings if isinstance(setting, int | float)]
    is_moderate = len(numbers) == len(settings) and all(0 <= n <= _LARGEST_SETTING for n in numbers)
    return is_moderate and numbers[2] < 1 and numbers[3] >= _SMALLEST_EPSILON and not group["differentiable"]


def _is_moderate(tensor: Tensor) -> bool:
    flat = tensor.data.reshape(-1)
    return flat.dot(flat).item() < 1e24
