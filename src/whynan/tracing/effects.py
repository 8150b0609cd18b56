"""Ops that do more than return a new tensor: views, writes, allocations, collectives and list ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, leaves, size_of, written_tensors
from whynan.graph.evidence import Write
from whynan.graph.sites import Site
from whynan.ops.traits import ACCUMULATES, ALLOCATES, BRINGS_IN, CANNOT_GO_BAD, RESIZES, SCATTERS
from whynan.results.finding import BadValue, Phase
from whynan.torch_internals.autograd import next_node_number
from whynan.torch_internals.dispatch import restore_version_counting
from whynan.torch_internals.tensors import base_of, readable, version
from whynan.tracing import births, collectives, propagation
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.values import all_finite, covers_storage, floats

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode


def run(mode: TracingMode, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op, tracer = site.op, mode.tracer
    if op.schema.is_composite and (result := mode.decompose(op.func, args, kwargs)) is not NotImplemented:
        return result
    copies: dict[int, Tensor] = {}
    count = args[0].numel() if op.name in RESIZES else 0
    if op.schema.written and not op.is_view:
        try:
            copies = _before_writing(mode, site, args, kwargs)
        except Exception as error:
            tracer.note_fault(f"follow {op.name}", error)
        if op.per_tensor and not op.name.startswith(("_fused", "_amp")):
            restore_version_counting()
    sent = collectives.before(mode, Call(site, args, kwargs, None)) if op.schema.is_collective else []
    try:
        result = op.run(*args, **kwargs)
    except Exception:
        tracer.note_contact(Call(site, args, kwargs, None))
        raise
    if torch.is_grad_enabled():
        mode.nodes.newest = (result, site, next_node_number())
    try:
        if op.name in RESIZES:
            if result.numel() > count and not tracer.labels.label_of(result):
                _allocated(mode, site, result)
        elif op.is_view and op.schema.written:  # it changes no value, but autograd counts it as a write
            if (values := readable(args[0])) is not None:
                tracer.labels.note_write(values, Write(site, version(args[0])))
        elif op.is_view:
            if tracer.labels.by_storage:
                propagation.follow_view(mode, site, args[0], result)
        elif op.name in ALLOCATES:
            _allocated(mode, site, result)
        elif op.schema.is_collective:
            collectives.after(mode, Call(site, args, kwargs, result), sent)
        else:
            _computed(mode, Call(site, args, kwargs, result), copies)
    except Exception as error:
        tracer.note_fault(f"follow {op.name}", error)
    return result


def _before_writing(
    mode: TracingMode, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, Tensor]:
    """Note the writes, and copy the operands that are about to be lost and may be needed, by `id`."""
    op, labels = site.op, mode.tracer.labels
    reads = not (op.moves or "self" in op.unread or op.schema.outs)
    is_scaling = op.name == "div" and not any(isinstance(leaf, Tensor) for leaf in leaves(args[1]))
    is_routine = op.name in ACCUMULATES or is_scaling or "self" not in op.schema.written or op.name[0] == "_"
    room = mode.tracer.tape.budget
    copies = {}
    for target in written_tensors(op, args, kwargs):
        values = readable(target)
        if values is None:
            continue
        is_first = labels.note_write(values, Write(site, version(target)))
        is_read = reads or (bool(op.schema.outs) and any(target is arg for arg in args))
        if is_read and values.nbytes <= room and floats(target) is not None:
            # A tensor that was written before under our eyes is known to be clean.
            at_risk = op.name not in CANNOT_GO_BAD and (is_first or not is_routine)
            if at_risk and is_routine and mode.stepping:  # a look is cheaper than a copy
                at_risk = not all_finite([values])
            if at_risk or labels.label_of(values):
                copies[id(target)] = target.data.clone()
                room -= values.nbytes
    return copies


def _computed(mode: TracingMode, live: Call, copies: dict[int, Tensor]) -> None:
    op, tracer = live.op, mode.tracer
    call = live.aliased()
    targets = call.written()
    if copies:
        pairs = zip(live.written(), targets, strict=True)
        copies = {id(alias): copies[id(target)] for target, alias in pairs if id(target) in copies}
    outputs = call.outputs()
    size = size_of([*outputs, *copies.values()]) + tracer.tape.least_size
    call = Call(call.site, call.args, call.kwargs, call.result, copies, size)
    if op.name in SCATTERS and op.in_place and call.only_moves:
        # The target may be a huge buffer, and only the values put into it are new.
        finite = all_finite(call.inputs()[1:]) and not births.has_bad_number(call)
    else:
        finite = all_finite(outputs)
    if not finite:
        propagation.follow(mode, call, finite, live.args)
        written = map(base_of, live.written())
        tracer.suspect(target for target in written if isinstance(target, torch.nn.Parameter))
    elif op.name in BRINGS_IN or not tracer.labels.by_storage:
        pass
    elif op.name == "copy" and all(tensor.dtype == torch.uint8 for tensor in call.args[:2]):
        tracer.labels.copy_bytes(*call.args[:2])
    elif tracer.labels.any_labelled([*leaves(call.args), *targets]):
        propagation.follow(mode, call, finite, live.args)
        for values in map(readable, () if op.name in SCATTERS else targets):
            if values is not None and covers_storage(values):
                tracer.labels.forget(values)
    tracer.tape.add(call)


def _allocated(mode: TracingMode, site: Site, result: Any) -> None:
    values = floats(result)
    if values is not None and values.numel():
        phase: Phase = "data" if mode.fetching else "forward" if site.node is None else "backward"
        mode.tracer.labels.label_all(
            values, [Flow.start(Origin(OriginKind.UNWRITTEN, site, BadValue.NAN, phase))]
        )
