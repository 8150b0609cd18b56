"""Carrying the tracing into other threads, which do not inherit a dispatch mode."""

from __future__ import annotations

import sys
from typing import Any

from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.mode import trace_this_thread
from whynan.tracing.thread import TracedThread, while_tracing


def install(patches: Patches) -> None:
    patches.wrap(Patch.THREAD_START, _start)
    patches.wrap(Patch.POOL_SUBMIT, _submit)
    patches.wrap(Patch.FUTURE_THEN, _then)


def _traced(parent: TracedThread, function: Function) -> Function:
    """Wrap a function so that it is traced on whichever thread runs it."""
    tracer, is_loading = parent.tracer, parent.is_loading
    caller = tracer.user_code.innermost(sys._getframe())
    started_by = parent.started_by if caller is None else (caller.f_code, caller.f_lasti)

    def run(*args: Any, **kwargs: Any) -> Any:
        if tracer.is_closed:
            return function(*args, **kwargs)
        with trace_this_thread(tracer) as thread:
            thread.is_loading, thread.started_by = is_loading, started_by
            return function(*args, **kwargs)

    return run


@while_tracing
def _start(parent: TracedThread, start: Function, child: Any) -> None:
    parent.nodes.tag_newest()
    if parent.tracer.capture.is_brief and child.daemon:  # It may feed the whole run, and would stay slow.
        parent.tracer.note_gap()
        start(child)
        return
    traced = _traced(parent, child.run)

    def run() -> None:
        del child.run  # This breaks the reference cycle.
        traced()

    child.run = run
    start(child)


@while_tracing
def _submit(
    parent: TracedThread, submit: Function, pool: Any, task: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Trace the task and not the pool's threads, which may be older than the tracing, or outlive it."""
    parent.nodes.tag_newest()
    with untraced():
        return submit(pool, _traced(parent, task), *args, **kwargs)


@while_tracing
def _then(parent: TracedThread, then: Function, future: Any, callback: Function) -> Any:
    """Trace a collective's callback. It runs on the backend's thread, where DDP's hooks write gradients."""
    return then(future, _traced(parent, callback))
