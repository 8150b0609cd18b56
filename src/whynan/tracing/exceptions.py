"""Whether an exception was provoked by bad values, or by an in-place write that the tracer saw."""

from __future__ import annotations

import linecache
import re
import sys
import textwrap
import traceback

from whynan.frames import place_at
from whynan.graph.calls import Call
from whynan.ops.traits import names, pseudo_op
from whynan.results.finding import BadValue
from whynan.torch_internals.autograd import OVERWRITE_MESSAGE
from whynan.tracing.alarms import Alarm
from whynan.tracing.mode import TracingMode
from whynan.tracing.origins import Flow
from whynan.tracing.tracer import blamed
from whynan.tracing.verdicts import CAST

MAX_OPS_BETWEEN = 12
"""How many ops may lie between the last sight of a bad value and an exception that it provoked."""
MAX_LINES_BETWEEN = 3
ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinity)\b|finite|constraint|support|between 0 and 1|converge|singular|probabilit"
    r"|linalg|illegal value|>=? 0|negative|positive|simplex|invalid numeric",
    re.IGNORECASE,
)
_ABOUT_INDICES = re.compile(r"out of (range|bounds)|non-negative|class values", re.IGNORECASE)
_COMPARISONS = names("eq ne gt ge lt le equal allclose isclose")


def alarm_behind(mode: TracingMode, error: BaseException) -> Alarm | None:
    tracer = mode.tracer
    if tracer.overwrite and OVERWRITE_MESSAGE in str(error):
        text = f'the backward pass raised "{OVERWRITE_MESSAGE}"'
        return Alarm("exception", text, tracer.overwrite.refused_at, overwrite=tracer.overwrite)
    now = mode.site(pseudo_op("exception"), sys._getframe())
    for call in reversed(tuple(tracer.contacts)):
        if now.clock - call.site.clock <= MAX_OPS_BETWEEN and (flows := _provokers(mode, call, error)):
            message = textwrap.shorten(str(error)[:200], 90, placeholder=" ...")
            text = f"{type(error).__name__.lstrip('_')} was raised" + (f': "{message}"' if message else "")
            return Alarm("exception", text, call.site, blamed(flows))
    return None


def _provokers(mode: TracingMode, call: Call, error: BaseException) -> list[Flow]:
    tracer, flows = mode.tracer, list[Flow]()
    if _ABOUT_INDICES.search(str(error)):
        found = filter(None, map(tracer.labels.label_of, call.inputs()))
        flows += [flow for label in found if label.verdict == CAST for flow in label.flows]
    if ABOUT_VALUES.search(str(error)):
        flows += [flow for tensor in call.inputs() for flow in tracer.flows_in(mode, tensor, call.site)]
    elif call.op.name in _COMPARISONS and _is_raised_after(call, error):
        flows += [
            f for tensor in call.inputs() for f in tracer.known_flows(tensor) if f.value == BadValue.NAN
        ]
    return flows


def _is_raised_after(comparison: Call, error: BaseException) -> bool:
    """Whether an `assert` or a `raise` stands right at a comparison, which a NaN always fails."""
    code, offset = comparison.site.library or (comparison.site.code, comparison.site.offset)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is not code or not 0 <= line - place_at(code, offset).line <= MAX_LINES_BETWEEN:
        return False
    return linecache.getline(code.co_filename, line).lstrip().startswith(("assert", "raise"))
