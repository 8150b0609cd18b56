"""The ways to read a tensor into Python that dispatch no op: `tolist`, `numpy`, printing and saving."""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import Any

from torch import Tensor

from whynan.ops.traits import pseudo_op
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Shared, Wrap
from whynan.tracing.control_flow import leaves_torch
from whynan.tracing.observer import UseKind
from whynan.tracing.origins import OriginKind
from whynan.tracing.thread import TracedThread, while_tracing

_READ = pseudo_op("escape")
_MAX_CALLERS = 12


def _noting(kind: UseKind) -> Wrap:
    @while_tracing
    def read(thread: TracedThread, original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        tracer = thread.tracer
        if tracer.labels.by_storage:
            with tracer.own_work("check a value that left torch"):
                if label := tracer.labels.label_of(tensor):
                    site = thread.site(_READ, sys._getframe())
                    leaves_torch(tracer, tensor, site, None if _is_for_torchs_own_error() else kind)
                    is_unwritten = all(flow.origin.kind is OriginKind.UNWRITTEN for flow in label.flows)
                    if kind is UseKind.TO_NUMPY and is_unwritten:
                        tracer.labels.forget(tensor)  # NumPy shares its memory, and may fill it unseen.
        return original(tensor, *args, **kwargs)

    return read


def _is_for_torchs_own_error() -> bool:
    """Return whether a distribution is printing the tensor into the exception that it is about to raise."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith("torch.distributions") for module in itertools.islice(modules, _MAX_CALLERS))


HOOKS = Shared.wrapping(
    {
        Patch.TOLIST: _noting(UseKind.TO_PYTHON),
        Patch.NUMPY: _noting(UseKind.TO_NUMPY),
        Patch.PICKLE: _noting(UseKind.SAVED),
        Patch.PRINT: _noting(UseKind.PRINTED),
    }
)
"""A `__torch_function__` may keep these wrappers in a table, and must then be handed the same ones for good.
So `whynan run --watch` holds them for the whole run."""
