"""Putting the tracer's hooks in place for as long as any tracer runs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from whynan.events.listener import Listener, StepCounter
from whynan.events.subscriptions import subscribed
from whynan.reports.text import say
from whynan.torch_internals.compiling import eager_execution
from whynan.torch_internals.dispatch import innermost_mode
from whynan.torch_internals.patching import Function, Patches, Shared
from whynan.torch_internals.samplers import Indices, run_worker_loop
from whynan.tracing.hooks import (
    anomaly,
    ctc,
    exports,
    external_tensors,
    host_reads,
    threads,
    training,
)
from whynan.tracing.hooks.loaders import LoaderTracking
from whynan.tracing.mode import trace_this_thread
from whynan.tracing.observer import Exporter, Observer
from whynan.tracing.thread import traced_thread
from whynan.tracing.tracer import Capture, Tracer

BRIEF_BATCHES = 3


def _install() -> None:
    with contextlib.ExitStack() as undo:
        patches = Patches()
        undo.callback(patches.undo)
        for part in (ctc, exports, threads, training):
            part.install(patches)
        for listener in (training.TrainingTracking(), LoaderTracking(), _WorkerTracing()):
            undo.enter_context(subscribed(listener))
        undo.enter_context(host_reads.HOOKS.held())
        undo.enter_context(external_tensors.hooked(patches))
        undo.enter_context(anomaly.suspended())
        _installed.push(undo.pop_all())


_installed = contextlib.ExitStack()
TRACER_HOOKS = Shared(_install, _installed.close)
_eager = contextlib.ExitStack()
EAGER_EXECUTION = Shared(lambda: _eager.enter_context(eager_execution(_note_compiled_call)), _eager.close)


class _WorkerTracing(Listener):
    """Gives each DataLoader worker that a traced thread starts a tracer of its own."""

    hears_ignored_code = True

    def worker_main(self) -> Function | None:
        if (thread := traced_thread()) is None:
            return None
        if thread.tracer.capture.is_brief:
            thread.tracer.note_gap()
        capture = replace(thread.tracer.capture, budget=thread.tracer.capture.budget // 8)
        return functools.partial(_run_traced_worker, capture, thread.tracer.exporter.for_worker())


def _run_traced_worker(capture: Capture, exporter: Callable[[], Exporter], *args: Any, **kwargs: Any) -> None:
    # Symptoms are left to the training process, which gets the labels with each batch.
    tracer = Tracer(capture, observer=Observer(), exporter=exporter(), on_note=say, steps=StepCounter())
    with contextlib.ExitStack() as tracing:
        if capture.is_brief:
            tracing.enter_context(subscribed(_FirstBatches(tracing.close)))
        tracing.enter_context(TRACER_HOOKS.held())
        tracing.enter_context(EAGER_EXECUTION.held())
        tracing.enter_context(trace_this_thread(tracer))
        run_worker_loop(*args, **kwargs)


class _FirstBatches(Listener):
    """Ends a worker's tracing after its first few batches."""

    hears_ignored_code = True

    def __init__(self, end: Callable[[], None]) -> None:
        self._end, self._fetched, self._is_fetching = end, 0, False

    def fetch_samples(self, fetch: Callable[[], Any], indices: Callable[[], Indices]) -> Any:
        if self._is_fetching:  # The dataset has a DataLoader of its own.
            return fetch()
        try:
            self._is_fetching = True
            batch = fetch()
        finally:
            self._is_fetching = False
        self._fetched += 1
        if self._fetched == BRIEF_BATCHES:
            self._end()
        return batch


def _note_compiled_call() -> None:
    if thread := traced_thread():
        thread.tracer.ran_compiled_code = True
        thread.tracer.on_note("compiled code runs eagerly while traced, so results may differ by rounding")


def _leave_forked_child_untraced() -> None:
    while (mode := innermost_mode()) is not None:
        mode.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child_untraced)
