"""Suspending `detect_anomaly`, which raises on harmless values, while the program believes it is on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Patches
from whynan.tracing.thread import traced_thread
from whynan.tracing.tracer import Capture


def note_for(capture: Capture) -> str:
    brief = ". Under --watch, most steps are not traced, and there it is on" if capture.is_brief else ""
    return f"detect_anomaly is suspended while tracing, because it raises on harmless values{brief}"


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    wanted = [torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()]

    def remember(enabled: bool, check_nan: bool = True) -> None:
        wanted[:] = enabled, check_nan
        if enabled and (thread := traced_thread()):
            thread.tracer.on_note(note_for(thread.tracer.capture))

    torch.set_anomaly_enabled(False)
    patches = Patches()
    patches.wrap(Patch.SET_ANOMALY, lambda _: lambda *args, **kwargs: remember(*args, **kwargs))
    patches.wrap(Patch.IS_ANOMALY, lambda _: lambda: wanted[0])
    patches.wrap(Patch.IS_ANOMALY_NAN, lambda _: lambda: wanted[1])
    try:
        yield
    finally:
        patches.undo()
        torch.set_anomaly_enabled(*wanted)
