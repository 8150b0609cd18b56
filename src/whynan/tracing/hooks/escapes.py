"""The ways out of torch that are no op: `tolist`, `numpy`, printing and saving."""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import Any

from torch import Tensor

from whynan.ops.traits import pseudo_op
from whynan.torch_internals import entry_points
from whynan.torch_internals.patching import Function, Patches, Wrap
from whynan.tracing.hooks.active import while_tracing
from whynan.tracing.mode import TracingMode
from whynan.tracing.origins import OriginKind

_ESCAPE = pseudo_op("escape")


def install(patches: Patches) -> None:
    patches.wrap(Tensor, "tolist", _noting("{} was handed to Python"))
    patches.wrap(Tensor, "numpy", _noting("{} was handed to NumPy", shares_memory=True))
    patches.wrap(Tensor, "__reduce_ex__", _noting("{} was saved"))
    entry_points.wrap_tensor_printing(patches, _noting("{} was printed"))


def _noting(text: str, shares_memory: bool = False) -> Wrap:
    @while_tracing
    def hook(mode: TracingMode, original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        tracer = mode.tracer
        if tracer.labels.by_storage:
            with tracer.guarded("check a value that left torch"):
                if label := tracer.labels.label_of(tensor):
                    site = mode.site(_ESCAPE, sys._getframe())
                    tracer.escape(tensor, None if _is_torchs_own_message() else text, site)
                    if shares_memory and all(
                        flow.origin.kind is OriginKind.UNWRITTEN for flow in label.flows
                    ):
                        tracer.labels.forget(tensor)  # NumPy may fill it unseen
        return original(tensor, *args, **kwargs)

    return hook


def _is_torchs_own_message() -> bool:
    """Whether a distribution is printing the tensor into the exception that it is about to raise."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith("torch.distributions") for module in itertools.islice(modules, 12))
