"""Ops that do more than return a new tensor: views, writes, allocations, collectives and list ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from whynan import faults
from whynan.graph.calls import Call, leaves, size_of, written_tensors
from whynan.graph.evidence import Write
from whynan.graph.sites import Site
from whynan.ops.traits import Op
from whynan.results.finding import BadValue, Phase
from whynan.torch_internals.devices import is_capturing
from whynan.torch_internals.dispatch import restore_version_counting
from whynan.torch_internals.redispatch import decompose
from whynan.torch_internals.tensors import base_of, readable, version
from whynan.tracing import collectives, new_origins, propagation, unwritten
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.tracing.thread import TracedThread
from whynan.values import all_finite, covers_storage, floats


def run(thread: TracedThread, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op that is not plain, and record what it did."""
    op, tracer = site.op, thread.tracer
    if op.schema.is_composite and (result := decompose(thread, op.func, args, kwargs)) is not NotImplemented:
        return result
    copies: dict[int, Tensor] = {}
    count = args[0].numel() if op.spec.resizes else 0
    if op.schema.written and not op.is_view:
        try:
            copies = _before_writing(thread, site, args, kwargs)
        except faults.ours(Exception) as error:
            tracer.note_fault(f"follow {op.name}", error)
        _count_versions(op)
    sent = collectives.before(thread, Call(site, args, kwargs, None)) if op.schema.is_collective else []
    try:
        result = op.run(*args, **kwargs)
    except faults.ours(Exception):
        tracer.note_bad_read(Call(site, args, kwargs, None))
        raise
    if torch.is_grad_enabled():
        thread.nodes.note(result, site)
    try:
        if op.spec.resizes:
            if result.numel() > count and not tracer.labels.label_of(result):
                _allocated(thread, site, result)
        elif op.is_view and op.schema.written:  # It changes no value, but autograd counts a write.
            if (values := readable(args[0])) is not None:
                tracer.labels.note_write(values, Write(site, version(args[0])))
        elif op.is_view:
            if tracer.labels.by_storage:
                propagation.follow_view(thread, site, args[0], result)
        elif op.spec.allocates:
            _allocated(thread, site, result)
        elif op.schema.is_collective:
            collectives.after(thread, Call(site, args, kwargs, result), sent)
        else:
            _record(thread, Call(site, args, kwargs, result), copies)
    except faults.ours(Exception) as error:
        tracer.note_fault(f"follow {op.name}", error)
    return result


def run_unseen(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op as plain torch would, and record nothing."""
    _count_versions(op)
    return op.run(*args, **kwargs)


def _count_versions(op: Op) -> None:
    if op.per_tensor and op.schema.written and not op.name.startswith(("_fused", "_amp")):
        restore_version_counting()


def _before_writing(
    thread: TracedThread, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, Tensor]:
    """Note an op's writes, and return copies of the operands that it will destroy, by their `id`.

    Copying every written tensor would double the cost of an optimizer. So one is copied only if it has a
    label, or if the op may make a bad value that cannot be explained without it. Routine arithmetic, such
    as `add_`, on a tensor that was written under the tracer before, needs no copy.
    """
    op, labels = site.op, thread.tracer.labels
    reads = not (op.moves or "self" in op.unread or op.schema.outs)
    is_scaling = op.name == "div" and not any(isinstance(leaf, Tensor) for leaf in leaves(args[1]))
    is_routine = op.spec.accumulates or is_scaling or "self" not in op.schema.written or op.name[0] == "_"
    room = thread.tracer.tape.budget
    copies = {}
    for target in written_tensors(op, args, kwargs):
        values = readable(target)
        if values is None:
            continue
        is_read = reads or (bool(op.schema.outs) and any(target is arg for arg in args))
        if is_read and labels.by_storage:
            new_origins.relabel_if_filled_unseen(thread, values, site)
        is_first = labels.note_write(values, Write(site, version(target)))
        if is_read and values.nbytes <= room and floats(target) is not None:
            # A tensor that was written under the tracer before has been scanned.
            at_risk = not op.spec.cannot_go_bad and (is_first or not is_routine)
            if at_risk and is_routine and thread.update is not None:  # A scan is cheaper than a copy.
                at_risk = not all_finite([values])
            if at_risk or labels.label_of(values):
                copies[id(target)] = target.data.clone()
                room -= values.nbytes
    return copies


def _record(thread: TracedThread, live: Call, copies: dict[int, Tensor]) -> None:
    """Scan the outputs of an op that writes or takes lists, update their labels, and put it on the tape."""
    op, tracer = live.op, thread.tracer
    call = live.aliased()
    targets = call.written()
    if copies:
        pairs = zip(live.written(), targets, strict=True)
        copies = {id(alias): copies[id(target)] for target, alias in pairs if id(target) in copies}
    outputs = call.outputs()
    size = size_of([*outputs, *copies.values()]) + tracer.tape.overhead
    call = Call(call.site, call.args, call.kwargs, call.result, copies, size)
    if op.spec.scatters and op.in_place and call.only_moves:
        # The target may be a huge buffer, and only the values put into it are new.
        finite = all_finite(call.inputs()[1:]) and not new_origins.has_bad_number(call)
    else:
        finite = (op.keeps_finite and tracer.labels.vouches_for(live.args)) or all_finite(outputs)
    if not finite:
        propagation.follow(thread, call, finite, live.args)
        written = map(base_of, live.written())
        tracer.observer.on_bad_parameters(
            target for target in written if isinstance(target, torch.nn.Parameter)
        )
    elif op.spec.brings_in or not tracer.labels.by_storage:
        pass
    elif op.name == "copy" and all(tensor.dtype == torch.uint8 for tensor in call.args[:2]):
        tracer.labels.copy_bytes(*call.args[:2])
    elif tracer.labels.any_labelled([*leaves(call.args), *targets]):
        propagation.follow(thread, call, finite, live.args)
        for values in map(readable, targets):
            if values is not None and not op.spec.scatters and covers_storage(values):
                tracer.labels.forget(values)
    tracer.tape.add(call)


def _allocated(thread: TracedThread, site: Site, result: Any) -> None:
    """Label fresh memory. The label counts only where an element turns out to be bad and unwritten."""
    values = floats(result)
    if values is not None and values.numel():
        phase: Phase = "data" if thread.is_loading else "forward" if site.node is None else "backward"
        origin = Origin(OriginKind.UNWRITTEN, site, BadValue.NAN, phase)
        origin.checksum = None if is_capturing() else unwritten.checksum_if_exposed(site, values)
        thread.tracer.labels.label_all(values, [Flow.start(origin)])
