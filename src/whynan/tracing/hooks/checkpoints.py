"""Weights that reach a module with no op to bring them in, as those of a memory-mapped checkpoint do."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules import module as modules

from whynan.tracing import births
from whynan.tracing.calls import Call
from whynan.tracing.hooks.active import active_mode
from whynan.tracing.ops import pseudo_op
from whynan.tracing.values import all_finite, floats

_SET = pseudo_op("set")


@contextlib.contextmanager
def hooked() -> Iterator[None]:
    with (
        modules.register_module_parameter_registration_hook(_registered),
        modules.register_module_buffer_registration_hook(_registered),
    ):
        yield


def _registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    mode = active_mode()
    if mode is None or not mode.tracer.sees_everything:
        return
    tracer = mode.tracer
    with tracer.guarded("look at a new weight"):
        values = floats(tensor)
        if values is not None and tracer.ledger.taint_of(values) is None and not all_finite([values]):
            call = Call(mode.site(_SET, sys._getframe()), (), {}, None)
            flow = births.brought_in(mode, call, 0, values.data, f"the {name} of a {type(module).__name__}")
            tracer.ledger.label_all(values.data, [flow])
