"""Carrying the tracing into threads, which do not inherit a dispatch mode."""

from __future__ import annotations

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.patching import Function, Patches
from whynan.torch_internals.process_groups import FUTURE
from whynan.tracing.hooks.active import while_tracing
from whynan.tracing.mode import TracingMode


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start)
    patches.wrap(ThreadPoolExecutor, "submit", _submit)
    patches.wrap(FUTURE, "then", _then)


def _traced(mode: TracingMode, function: Function) -> Function:
    tracer, fetching = mode.tracer, mode.fetching
    caller = tracer.user_code.innermost(sys._getframe())
    started_by = mode.started_by if caller is None else (caller.f_code, caller.f_lasti)

    def run(*args: Any, **kwargs: Any) -> Any:
        if tracer.closed:
            return function(*args, **kwargs)
        with tracer.on_this_thread() as own:
            own.fetching, own.started_by = fetching, started_by
            return function(*args, **kwargs)

    return run


@while_tracing
def _start(mode: TracingMode, start: Function, thread: Any) -> None:
    mode.nodes.tag_newest()
    traced = _traced(mode, thread.run)

    def run() -> None:
        del thread.run  # breaks the reference cycle
        traced()

    thread.run = run
    start(thread)


@while_tracing
def _submit(
    mode: TracingMode, submit: Function, pool: Any, task: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """A pool's threads may be older than the tracing, or outlive it, so each task is traced instead."""
    mode.nodes.tag_newest()
    with untraced():
        return submit(pool, _traced(mode, task), *args, **kwargs)


@while_tracing
def _then(mode: TracingMode, then: Function, future: Any, callback: Function) -> Any:
    """A collective's callbacks run on the backend's threads, where DDP's hooks write the gradients."""
    return then(future, _traced(mode, callback))
