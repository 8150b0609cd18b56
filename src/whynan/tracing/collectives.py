"""Ops that exchange values with other ranks. Their results are not ready on return, so none is read."""

from __future__ import annotations

from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.evidence import Write
from whynan.torch_internals.process_groups import group_in
from whynan.tracing.labels import distinct_flows
from whynan.tracing.new_origins import flows_in
from whynan.tracing.origins import Flow, OriginKind
from whynan.tracing.thread import TracedThread
from whynan.values import covers_storage, floats

_WRITE_NOTHING = ("wait", "send", "barrier", "monitored_barrier", "_wrap")


def before(thread: TracedThread, call: Call) -> list[Flow]:
    """Return the flows that this rank puts into a collective. Once that has begun, its tensors may change."""
    tracer, sent = thread.tracer, []
    with tracer.own_work(f"follow {call.op.name}"):
        flows = (flow for tensor in _contribution(call) for flow in flows_in(thread, tensor, call.site))
        sent = [flow for flow in distinct_flows(flows) if flow.origin.kind is not OriginKind.UNWRITTEN]
    with tracer.own_work("tell the other ranks what was sent"):
        tracer.exporter.before_collective(call, sent)
    return sent


def after(thread: TracedThread, call: Call, sent: list[Flow]) -> None:
    """Note what a collective writes. A rank's own origins stay on a reduction, which keeps their values."""
    if call.op.name.startswith(_WRITE_NOTHING):
        return
    tracer, labels = thread.tracer, thread.tracer.labels
    own = [flow for flow in sent if flow.is_computed] if "reduce" in call.op.name else []
    targets = call.args[0] if call.op.schema.namespace == "c10d" else call.result
    for values in map(floats, leaves(targets)):
        if values is not None:
            labels.note_write(values, Write(call.site, None))
            if own:
                labels.label_all(
                    values, [flow.through(call.site, flow.value, flow.phase, False) for flow in own]
                )
            elif covers_storage(values):
                labels.forget(values)
            tracer.bad_results += 1


def _contribution(call: Call) -> list[Tensor]:
    """Return the tensors whose values this rank sends."""
    arguments = call.named()
    if (group := group_in(arguments)) is None or call.op.name.startswith("recv"):
        return []
    if call.op.name == "broadcast" and arguments.get("root_rank", arguments.get("src")) != group.rank():
        return []
    inputs = (leaves(value) for name, value in arguments.items() if not name.startswith("out"))
    return [] if "barrier" in call.op.name else [t for each in inputs for t in each if isinstance(t, Tensor)]
