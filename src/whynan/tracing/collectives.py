"""Ops that exchange values with other ranks. Their results are not ready on return, so none is read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.evidence import Write
from whynan.graph.sites import Site
from whynan.torch_internals.process_groups import group_in
from whynan.tracing.labels import LabelStore, distinct
from whynan.tracing.origins import Flow, OriginKind
from whynan.values import covers_storage, floats

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

_WRITE_NOTHING = ("wait", "send", "barrier", "monitored_barrier", "_wrap")


def before(mode: TracingMode, call: Call) -> list[Flow]:
    """The flows that this rank puts into a collective. Once that has begun, its tensors may change."""
    tracer, sent = mode.tracer, []
    with tracer.guarded(f"follow {call.op.name}"):
        flows = (flow for tensor in _contribution(call) for flow in tracer.flows_in(mode, tensor, call.site))
        sent = [flow for flow in distinct(flows) if flow.origin.kind is not OriginKind.UNWRITTEN]
    with tracer.guarded("tell the other ranks what was sent"):
        tracer.on_collective(call, sent)
    return sent


def after(mode: TracingMode, call: Call, sent: list[Flow]) -> None:
    """Note the writes. A rank's own origins stay on a sum, which cannot lose them."""
    if call.op.name.startswith(_WRITE_NOTHING):
        return
    tracer, labels = mode.tracer, mode.tracer.labels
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


def deliverer(labels: LabelStore, call: Call, operand: Tensor) -> Site | None:
    """The collective that filled an operand of `call`, if one did."""
    writes = [write.site for write in labels.writes.get(operand.untyped_storage(), ())]
    if not writes and call.op.name == "copy":
        # Gloo reduces into a buffer of its own, and copies this rank's part out when it is waited for.
        before = [write.site for write in labels.writes.get(call.args[0].untyped_storage(), ())][-2:-1]
        writes = [site for site in before if "reduce_scatter" in site.op.name]
    return next((site for site in reversed(writes) if site.op.schema.is_collective), None)


def _contribution(call: Call) -> list[Tensor]:
    arguments = call.named()
    if (group := group_in(arguments)) is None or call.op.name.startswith("recv"):
        return []
    if call.op.name == "broadcast" and arguments.get("root_rank", arguments.get("src")) != group.rank():
        return []
    inputs = (leaves(value) for name, value in arguments.items() if not name.startswith("out"))
    return [] if "barrier" in call.op.name else [t for each in inputs for t in each if isinstance(t, Tensor)]
