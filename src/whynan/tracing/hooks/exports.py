"""Stepping aside while a model is exported, so that the export is what it would be without whynan."""

from __future__ import annotations

from typing import Any

from whynan.torch_internals.dispatch import stepped_aside
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.thread import TracedThread, while_tracing

_EXPORTERS = (
    Patch.JIT_TRACE,
    Patch.JIT_TRACE_MODULE,
    Patch.JIT_TRACE_KEYWORDS,
    Patch.JIT_GRAPH,
    Patch.FX_TRACE,
    Patch.EXPORT,
)


def install(patches: Patches) -> None:
    for patch in _EXPORTERS:
        patches.wrap(patch, _export)


@while_tracing
def _export(thread: TracedThread, export: Function, /, *args: Any, **kwargs: Any) -> Any:
    thread.nodes.tag_newest()
    with stepped_aside():
        return export(*args, **kwargs)
