"""Bad values that steer the program without staying bad: `item`, `argmax`, and the user's own tests."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.ops.traits import CASTS, names
from whynan.torch_internals.tensors import readable
from whynan.tracing.labels import Label
from whynan.tracing.origins import Flow
from whynan.values import floats

if TYPE_CHECKING:
    from whynan.tracing.mode import TracingMode

TESTED, RANKED, CAST = "tested", "ranked", "cast"
_TO_PYTHON = "_local_scalar_dense"
_CHOOSES = ("argmax", "argmin", "topk")
_MAY_CHOOSE = ("max", "min", "sort")  # often called for their values alone
_SKIPS_NAN = ("nansum", "nanmedian")
_LOGIC = names(
    """any all sum count_nonzero max min amax amin logical_not logical_and logical_or bitwise_not bitwise_and
    bitwise_or mul add eq ne gt ge lt le stack cat _to_copy"""
)


def follow(mode: TracingMode, call: Call, labelled: list[tuple[Tensor, Label]]) -> None:
    if call.site.node is not None:
        return
    for tensor, label in labelled:
        if label.verdict:
            _follow_verdict(mode, call, tensor, label)
        elif any(flow.is_computed for flow in label.flows) and floats(tensor) is not None:
            _follow_value(mode, call, tensor)


def _follow_verdict(mode: TracingMode, call: Call, tensor: Tensor, label: Label) -> None:
    flows, name = list(label.flows), call.op.name
    if label.verdict == CAST:
        return
    if label.verdict == RANKED:
        mode.tracer.remark("decision", "a NaN decided which element was chosen", flows, call.site)
    elif name == _TO_PYTHON and tensor.dtype == torch.bool:
        mode.tracer.remark("test", f"your own test found {flows[0].value}", flows, call.site)
    elif name in _LOGIC:
        for output in call.outputs():
            _mark(mode, output, flows, TESTED)


def _follow_value(mode: TracingMode, call: Call, tensor: Tensor) -> None:
    tracer, name, outputs = mode.tracer, call.op.name, call.outputs()
    if name == _TO_PYTHON:
        tracer.escape(tensor, "{} was handed to Python", call.site)
    elif name in _CHOOSES or (name in CASTS and _is_integer(outputs[0])):
        what = "was cast to an integer" if name in CASTS else f"decided the result of {name}"
        tracer.remark("decision", f"a NaN {what}", _found(mode, tensor, "nan"), call.site)
        if name in CASTS:  # an infinity is often cast and then clamped, so it matters only as an index
            _mark(mode, outputs[0], [flow for flow in tracer.known_flows(tensor) if flow.is_computed], CAST)
    elif name in _SKIPS_NAN:  # the program expects them, so showing them afterwards is no symptom
        for flow in _found(mode, tensor, "nan"):
            flow.origin.is_handled = True
    elif name in _MAY_CHOOSE and len(outputs) == 2:
        _mark(mode, outputs[1], _found(mode, tensor, "nan"), RANKED)
    elif call.site.direct and call.site.library is None and (sought := _sought(call)):
        _mark(mode, outputs[0], _found(mode, tensor, sought), TESTED)


def _sought(call: Call) -> str | None:
    """What a call tests for. `isfinite` arrives as `x == x` and `x.abs() != inf`."""
    name = call.op.name
    if name in ("isnan", "isinf", "isposinf", "isneginf"):
        return "nan" if name == "isnan" else "inf"
    if name in ("eq", "ne"):
        left, right = call.args[:2]
        if isinstance(right, Tensor):
            return "nan" if floats(right) is not None and left.is_set_to(right) else None
        return "inf" if isinstance(right, float) and math.isinf(right) else None
    return None


def _found(mode: TracingMode, tensor: Tensor, sought: str) -> list[Flow]:
    values = floats(tensor)
    if values is None:
        return []
    where = values.isnan() if sought == "nan" else values.isinf()
    shares = mode.tracer.labels.shares(values, values)
    return [flow for flow, mask in shares if flow.is_computed and (mask & where).any()]


def _mark(mode: TracingMode, output: Tensor, flows: list[Flow], verdict: str) -> None:
    if flows and floats(output) is None and (values := readable(output)) is not None:
        mode.tracer.labels.label_all(values, flows, verdict)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
