"""Rewinding Accelerate's count of accumulated batches, which a replay would otherwise shift."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from whynan.models import live_instances


@contextlib.contextmanager
def rewound(count: int) -> Iterator[None]:
    """Have `accumulate` treat the next `count` batches as it did the last `count`, and then forget them."""
    with contextlib.ExitStack() as exits:
        for accelerator in _accelerators():
            state = accelerator.gradient_state
            exits.callback(setattr, accelerator, "step", accelerator.step)
            exits.callback(setattr, state, "sync_gradients", state.sync_gradients)
            exits.callback(setattr, state, "plugin_kwargs", state.plugin_kwargs)
            # It updates when its count is a multiple of the number of batches to accumulate.
            accelerator.step = (0 if state.sync_gradients else accelerator.step) - count
            state.plugin_kwargs = {**state.plugin_kwargs, "sync_with_dataloader": False}
        yield


def _accelerators() -> list[Any]:
    """Return the live Accelerators. No prepared object refers to its own, so this searches the heap."""
    module = sys.modules.get("accelerate.accelerator")
    if module is None or not module.GradientState._shared_state:
        return []
    found = live_instances(module.Accelerator)
    # A traceback may be keeping one whose constructor failed.
    return [each for each in found if "step" in vars(each) and "gradient_state" in vars(each)]
