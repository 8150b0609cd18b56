"""Stepping aside while a model is exported, so that the export is what it would be without whynan."""

from __future__ import annotations

from typing import Any

from whynan.torch_internals.compiling import compiling_again
from whynan.torch_internals.dispatch import stepped_aside
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.thread import traced_thread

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
        patches.wrap(patch, _stepping_aside)


def _stepping_aside(export: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (thread := traced_thread(even_in_export=True)) is None:  # `make_fx` has entered its mode by now.
            return export(*args, **kwargs)
        thread.nodes.tag_newest()
        with stepped_aside(), compiling_again():
            return export(*args, **kwargs)

    return wrapper
