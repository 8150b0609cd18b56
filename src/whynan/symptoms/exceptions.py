"""Tying an exception to the bad values that provoked it, or to the in-place write that autograd refused."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from whynan.frames import place_at
from whynan.graph.calls import Call, is_float
from whynan.graph.evidence import Write
from whynan.graph.sites import Site, place_of
from whynan.results.finding import BadValue
from whynan.sources import source_lines
from whynan.symptoms import policy
from whynan.symptoms.traced import Overwrite, TracedSymptom, to_blame
from whynan.torch_internals import autograd
from whynan.torch_internals.tensors import readable
from whynan.tracing.labels import Derived, LabelStore
from whynan.tracing.new_origins import flows_in
from whynan.tracing.origins import Flow
from whynan.tracing.tape import Tape
from whynan.tracing.thread import TracedThread
from whynan.tracing.tracer import tick

MAX_OPS_BETWEEN = 12
"""How many ops may lie between the last read of a bad value and an exception that it provoked."""
MAX_LINES_BETWEEN = 3
_ABOUT_INDICES = re.compile(r"out of (range|bounds)|non-negative|class values", re.IGNORECASE)


def symptom_behind(thread: TracedThread, error: BaseException) -> TracedSymptom | None:
    """Return a symptom if one of the last few ops read bad values, and the exception fits that op."""
    now = tick()
    recent = [call for call in tuple(thread.tracer.bad_reads) if now - call.site.clock <= MAX_OPS_BETWEEN]
    for call in reversed(recent):
        if _can_steer(thread.tracer.tape, call, recent) and (flows := _provoking_flows(thread, call, error)):
            return TracedSymptom(policy.of_exception(error), call.site, to_blame(flows))
    return None


def _can_steer(tape: Tape, call: Call, bad_reads: list[Call]) -> bool:
    """Return whether a call can have decided what the program did next.

    Floats decide nothing while they stay in tensors. They have to reach an op that raises, or that gives a
    Python number, a boolean or an integer. An op that raised, and a read into Python, are not on the tape.
    """
    deciding = [each for each in bad_reads if tape.find(each.site) is None]
    for each in tape.since(call.site.clock):
        if not (outputs := each.outputs()) or not all(map(is_float, outputs)):
            deciding.append(each)
    earlier = tape.ancestors(
        [tensor for each in deciding for tensor in each.inputs()], tick(), call.site.clock
    )
    return any(each.site.clock == call.site.clock for each in (*deciding, *earlier))


def _provoking_flows(thread: TracedThread, call: Call, error: BaseException) -> list[Flow]:
    labels, flows = thread.tracer.labels, list[Flow]()
    if _ABOUT_INDICES.search(str(error)):
        found = filter(None, map(labels.label_of, call.inputs()))
        flows += [flow for label in found if label.derived_by is Derived.CAST for flow in label.flows]
    if policy.is_about_values(error):
        flows += [flow for tensor in call.inputs() for flow in flows_in(thread, tensor, call.site)]
    elif call.op.spec.compares and _is_raised_right_after(call, error):
        flows += [f for tensor in call.inputs() for f in labels.flows(tensor) if f.value == BadValue.NAN]
    return flows


def _is_raised_right_after(comparison: Call, error: BaseException) -> bool:
    """Return whether an `assert` or a `raise` directly follows a comparison, which a NaN always fails."""
    code, offset = comparison.site.library or (comparison.site.code, comparison.site.offset)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is not code or not 0 <= line - place_at(code, offset).line <= MAX_LINES_BETWEEN:
        return False
    lines = source_lines(code.co_filename, code) or ()
    return "".join(lines[line - 1 : line]).lstrip().startswith(("assert", "raise"))


def find_overwrite(thread: TracedThread, roots: Sequence[Any], message: str, site: Site) -> Overwrite | None:
    """Return the write behind autograd's in-place error, or None if no node behind `roots` gives that error.

    Torch names neither the node nor the write. So every node's saved tensors are unpacked, and the latest
    node that complains in the same words is the one. The write is then the first to that tensor's storage
    after it was saved, at the version that the message says was expected.
    """
    failing = [
        (node, tensor)
        for node in autograd.nodes_behind(roots)
        for tensor, complaint in autograd.overwritten_tensors(node)
        if complaint.partition("Hint")[0] == message.partition("Hint")[0]
    ]
    if not failing:
        return None
    tracer = thread.tracer
    node, tensor = max(failing, key=lambda pair: autograd.node_number(pair[0]))
    saved_by = thread.nodes.site_of(node, None)
    if tensor is None and (call := tracer.tape.find(saved_by)):  # Torch 2.9 gives only its shape.
        fitting = (t for t in (*call.outputs(), *call.inputs()) if f" {list(t.shape)}]" in message)
        tensor = next((t for t in fitting if _writes_after(tracer.labels, t, saved_by)), None)
    if tensor is None:
        return Overwrite(site, saved_by)
    later = _writes_after(tracer.labels, tensor, saved_by)
    expected = int(message.partition("expected version ")[2].split()[0])
    counted = [write.site for write in later if write.version is not None and write.version >= expected]
    return Overwrite(
        site, saved_by, min(counted, key=_is_through_data, default=None), tracer.names.of(tensor)
    )


def _is_through_data(write: Site) -> bool:
    """Return whether a write went through `.data`, whose own version counter autograd does not check."""
    place = place_of(write)
    return place is not None and re.search(r"\.data\b", place.source[place.column :]) is not None


def _writes_after(labels: LabelStore, tensor: Tensor, site: Site) -> list[Write]:
    values = readable(tensor)
    writes = () if values is None else labels.writes.get(values.untyped_storage()) or ()
    return [write for write in writes if write.site.clock > site.clock]
