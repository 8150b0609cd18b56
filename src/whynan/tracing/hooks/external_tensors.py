"""Tensors that no op brings in: those on borrowed memory, and the weights of a memory-mapped checkpoint."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

from whynan.graph.calls import Call
from whynan.ops.traits import pseudo_op
from whynan.results.finding import Subject
from whynan.torch_internals.dispatch import stepped_aside
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing import new_origins
from whynan.tracing.thread import TracedThread, traced_thread, while_tracing
from whynan.values import all_finite, floats

_SET = pseudo_op("set")


@contextlib.contextmanager
def hooked(patches: Patches) -> Iterator[None]:
    patches.wrap(Patch.NEW_TENSOR, _construct)
    patches.wrap(Patch.FROM_BUFFER, _borrow)
    patches.wrap(Patch.FROM_DLPACK, _borrow)
    with (
        modules.register_module_parameter_registration_hook(_registered),
        modules.register_module_buffer_registration_hook(_registered),
    ):
        yield


@while_tracing
def _borrow(thread: TracedThread, borrow: Function, *args: Any, **kwargs: Any) -> Any:
    tensor = borrow(*args, **kwargs)
    _label_if_bad(thread, tensor, None)
    return tensor


@while_tracing
def _construct(thread: TracedThread, new: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A mode gives each result a Python object of the class Tensor, and then it cannot become a subclass."""
    if kind is Tensor:
        return new(kind, *args, **kwargs)
    with stepped_aside():
        return new(kind, *args, **kwargs)


def _registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if (thread := traced_thread()) and thread.tracer.capture.whole_program:
        _label_if_bad(thread, tensor, Subject("tensor", f"the {name} of a {type(module).__name__}"))


def _label_if_bad(thread: TracedThread, tensor: Tensor | None, subject: Subject | None) -> None:
    tracer = thread.tracer
    with tracer.own_work("look at a new tensor"):
        values = floats(tensor)
        if values is not None and tracer.labels.label_of(values) is None and not all_finite([values]):
            call = Call(thread.site(_SET, sys._getframe()), (), {}, None)
            tracer.labels.label_all(
                values.data, [new_origins.from_outside(thread, call, values.data, subject)]
            )
