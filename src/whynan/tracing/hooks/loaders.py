"""Around a DataLoader: the data phase, sample indices, and tracing inside worker processes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from whynan.graph.sites import Site
from whynan.ops.traits import pseudo_op
from whynan.reports.text import say
from whynan.results.finding import BadValue, Finding
from whynan.torch_internals import entry_points
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.batches import guilty_samples, tensors_in
from whynan.tracing.hooks.active import active_mode, while_tracing
from whynan.tracing.mode import TracingMode
from whynan.tracing.origins import Batch, Flow, Origin, OriginKind
from whynan.tracing.tracer import Options, Tracer
from whynan.values import floats

Installer = Callable[[], AbstractContextManager[None]]
MAX_SHARED_TENSORS = 128
"""How many of the workers' tensors the tape may keep alive. Each holds a file descriptor."""


def install(patches: Patches, installed: Installer) -> None:
    @while_tracing
    def start_workers(mode: TracingMode, start: Function, *args: Any) -> None:
        loop = functools.partial(_traced_worker_loop, installed, mode.tracer.options)
        original = entry_points.swap_worker_loop(loop)
        try:
            start(*args)
        finally:
            entry_points.swap_worker_loop(original)

    entry_points.wrap_worker_start(patches, start_workers)
    entry_points.wrap_fetch(patches, _fetch)
    entry_points.wrap_next_batch(patches, _next_batch)


def _traced_worker_loop(installed: Installer, options: Options, *args: Any, **kwargs: Any) -> None:
    # Symptoms are left to the training process, which gets the origins with each batch.
    tracer = Tracer(replace(options, budget=options.budget // 8), lambda alarm: None, say)
    with installed(), tracer.on_this_thread():
        entry_points.run_worker_loop(*args, **kwargs)


@while_tracing
def _next_batch(mode: TracingMode, advance: Function, iterator: Any) -> Any:
    before, mode.fetching = mode.fetching, True
    try:
        data = advance(iterator)
    finally:
        mode.fetching = before
    tracer = mode.tracer
    if tracer.labels.by_storage:
        with tracer.guarded("look at a batch"):
            for tensor in tensors_in(data):
                for flow in getattr(tracer.labels.label_of(tensor), "flows", ()):
                    if flow.origin.site.op is _IN_WORKER and flow.origin.account:  # workers run ahead
                        flow.origin.account = replace(flow.origin.account, step=tracer.step)
    return data


@while_tracing
def _fetch(mode: TracingMode, fetch: Function, fetcher: Any, indices: Any) -> Any:
    before, mode.fetching = mode.fetching, True
    try:
        data = fetch(fetcher, indices)
    finally:
        mode.fetching = before
    tracer = mode.tracer
    with tracer.guarded("look at a batch"):
        rows = entry_points.fetched_indices(fetcher, indices)
        batch = Batch(len(rows), tuple(str(row) for row in rows)) if rows else None
        if torch.utils.data.get_worker_info() is None or before:
            _deliver(tracer, data, batch)
        else:
            return _Parcel(
                data, batch, [sent for tensor in tensors_in(data) for sent in _send(tracer, tensor)]
            )
    return data


def _deliver(tracer: Tracer, data: Any, batch: Batch | None) -> None:
    for tensor in tensors_in(data) if batch else ():
        assert batch is not None
        tracer.batches.register(tensor, batch)
        if (values := floats(tensor)) is not None and tracer.labels.label_of(values):
            shares = tracer.labels.shares(values, values)
            marked = [(flow._replace(samples=guilty_samples(mask, batch)), mask) for flow, mask in shares]
            if marked:
                tracer.labels.label(values, marked)


_IN_WORKER = pseudo_op("DataLoader worker")


@dataclass
class _Sent:
    """An origin on its way from a worker. Its code and evidence stay there, so it is diagnosed first."""

    tensor: Tensor
    mask: Tensor
    kind: OriginKind
    value: BadValue
    worked: bool
    account: Finding
    keepsake: object


def _send(tracer: Tracer, tensor: Tensor) -> list[_Sent]:
    values, archive = floats(tensor), tracer.archive
    shares = [] if values is None else tracer.labels.shares(values, values)
    return [
        _Sent(
            tensor,
            mask,
            flow.origin.kind,
            flow.value,
            flow.worked,
            archive.account(flow.origin),
            archive.keepsake(flow.origin),
        )
        for flow, mask in shares
    ]


@dataclass
class _Parcel:
    """A batch with its origins. It unpickles as the bare batch, so the program never sees it."""

    data: Any
    batch: Batch | None
    sent: list[_Sent]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.data, self.batch, self.sent)


def _unpack(data: Any, batch: Batch | None, sent: list[_Sent]) -> Any:
    if (mode := active_mode()) is None:
        return data
    tracer = mode.tracer
    with tracer.guarded("receive a batch"):
        shares: dict[Tensor, list[tuple[Flow, Tensor]]] = {}
        for item in sent:
            site = Site(_IN_WORKER, None, 0, None, False, None, tracer.tick(), tracer.step, None)
            origin = Origin(item.kind, site, item.value, "data", account=item.account, keepsake=item.keepsake)
            shares.setdefault(item.tensor, []).append(
                (Flow.start(origin)._replace(worked=item.worked), item.mask)
            )
        for tensor, labels in shares.items():
            if (values := floats(tensor)) is not None:
                tracer.labels.forget(values)
                tracer.labels.label(values, labels)
        _deliver(tracer, data, batch)
        tracer.tape.age(sum(1 for _ in tensors_in(data)) * tracer.tape.budget // MAX_SHARED_TENSORS)
    return data
