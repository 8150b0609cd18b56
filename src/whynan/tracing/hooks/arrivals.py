"""Tensors that no op brings in: those on borrowed memory, and the weights of a memory-mapped checkpoint."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from whynan.graph.calls import Call
from whynan.ops.traits import pseudo_op
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing import births
from whynan.tracing.hooks.active import active_mode, while_tracing
from whynan.tracing.mode import TracingMode
from whynan.values import all_finite, floats

_SET = pseudo_op("set")


@contextlib.contextmanager
def hooked(patches: Patches) -> Iterator[None]:
    for name in ("frombuffer", "from_dlpack"):
        patches.wrap(torch, name, _borrow)
    with (
        modules.register_module_parameter_registration_hook(_registered),
        modules.register_module_buffer_registration_hook(_registered),
    ):
        yield


@while_tracing
def _borrow(mode: TracingMode, borrow: Function, *args: Any, **kwargs: Any) -> Any:
    tensor = borrow(*args, **kwargs)
    _look_at(mode, tensor, "")
    return tensor


def _registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if (mode := active_mode()) and mode.tracer.sees_everything:
        _look_at(mode, tensor, f"the {name} of a {type(module).__name__}")


def _look_at(mode: TracingMode, tensor: Tensor | None, subject: str) -> None:
    tracer = mode.tracer
    with tracer.guarded("look at a new tensor"):
        values = floats(tensor)
        if values is not None and tracer.labels.label_of(values) is None and not all_finite([values]):
            call = Call(mode.site(_SET, sys._getframe()), (), {}, None)
            tracer.labels.label_all(values.data, [births.brought_in(mode, call, 0, values.data, subject)])
