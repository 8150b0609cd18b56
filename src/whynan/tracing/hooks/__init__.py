"""Wrappers around the parts of torch that are not ops. They do nothing on a thread that is not traced."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from whynan.torch_internals.compiling import eager_execution
from whynan.torch_internals.dispatch import innermost_mode
from whynan.torch_internals.patching import Patches
from whynan.tracing.hooks import (
    anomaly,
    arrivals,
    backward,
    escapes,
    loaders,
    modules,
    optimizers,
    skimming,
    threads,
)
from whynan.tracing.hooks.active import active_mode

_lock = threading.RLock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Keep the hooks in place. When the last user leaves, torch is as it was."""
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _install() -> None:
    with contextlib.ExitStack() as undo:
        patches = Patches()
        undo.callback(patches.undo)
        for part in (backward, escapes, modules, skimming, threads):
            part.install(patches)
        loaders.install(patches, installed)
        undo.enter_context(arrivals.hooked(patches))
        undo.enter_context(optimizers.hooked(patches))
        undo.enter_context(anomaly.suspended())
        undo.enter_context(eager_execution(_note_compiled_call))
        _undo.push(undo.pop_all())


def _note_compiled_call() -> None:
    if mode := active_mode():
        mode.tracer.on_note("compiled code runs eagerly while traced, so results may differ by rounding")


def _leave_forked_child_alone() -> None:
    global _lock
    _lock = threading.RLock()
    while (mode := innermost_mode()) is not None:
        mode.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child_alone)
