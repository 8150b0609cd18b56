"""Bad values that leave torch or steer the program: `item`, `argmax`, and the program's own tests."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.results.finding import BadValue
from whynan.torch_internals.tensors import readable
from whynan.tracing.labels import Derived, Label
from whynan.tracing.observer import Use, UseKind
from whynan.tracing.origins import Flow
from whynan.tracing.tracer import Tracer
from whynan.values import floats, worst_value

_Sought = Literal["nan", "inf"]


def follow(tracer: Tracer, call: Call, labelled: list[tuple[Tensor, Label]]) -> None:
    """Tell the observer if a forward call makes use of its labelled operands in one of those ways."""
    if call.site.node is not None:
        return
    for tensor, label in labelled:
        if label.derived_by:
            _follow_derived(tracer, call, tensor, label)
        elif any(flow.is_computed for flow in label.flows) and floats(tensor) is not None:
            _follow_value(tracer, call, tensor)


def leaves_torch(tracer: Tracer, tensor: Tensor, site: Site, kind: UseKind | None) -> None:
    """Note that a tensor's values are being read into Python. With no `kind`, the observer is not told."""
    if flows := tracer.labels.flows(tensor):
        tracer.note_bad_read(Call(site, (tensor,), {}, None))
    if kind and (flows := [flow for flow in flows if flow.is_computed]):
        values = floats(tensor)
        assert values is not None
        value = worst_value(values.data)
        if kind is not UseKind.PRINTED:
            tracer.round_trips.depart(flows[0]._replace(value=value), site, values.data)
        tracer.observer.on_use(Use(kind, site, flows, value))


def _follow_derived(tracer: Tracer, call: Call, tensor: Tensor, label: Label) -> None:
    flows, spec = list(label.flows), call.op.spec
    if label.derived_by is Derived.CHOICE:
        _tell(tracer, UseKind.CHOICE_USED, call.site, flows)
    elif label.derived_by is Derived.TEST and spec.to_python and tensor.dtype == torch.bool:
        tracer.observer.on_use(Use(UseKind.TESTED, call.site, flows, flows[0].value))
    elif label.derived_by is Derived.TEST and spec.combines_tests:
        for output in call.outputs():
            _mark(tracer, output, flows, Derived.TEST)


def _follow_value(tracer: Tracer, call: Call, tensor: Tensor) -> None:
    spec, outputs = call.op.spec, call.outputs()
    if call.site.direct and _is_a_test(call, tensor):
        tracer.observer.on_test(tracer.labels.flows(tensor))
    if spec.to_python:
        leaves_torch(tracer, tensor, call.site, UseKind.TO_PYTHON)
    elif spec.chooses:
        _tell(tracer, UseKind.CHOSE, call.site, _holding(tracer, tensor, "nan"))
    elif spec.casts and _is_integer(outputs[0]):
        _tell(tracer, UseKind.CAST_TO_INTEGER, call.site, _holding(tracer, tensor, "nan"))
        # An infinity is often cast and then clamped, so it matters only if it fails as an index.
        _mark(tracer, outputs[0], [f for f in tracer.labels.flows(tensor) if f.is_computed], Derived.CAST)
    elif spec.skips_nan:  # The program expects them, so showing them afterwards is no symptom.
        for flow in _holding(tracer, tensor, "nan"):
            flow.origin.is_handled = True
    elif spec.may_choose and len(outputs) == 2:
        _mark(tracer, outputs[1], _holding(tracer, tensor, "nan"), Derived.CHOICE)
    elif call.site.direct and call.site.library is None and (sought := _tested_for(call)):
        _mark(tracer, outputs[0], _holding(tracer, tensor, sought), Derived.TEST)


def _tell(tracer: Tracer, kind: UseKind, site: Site, nans: list[Flow]) -> None:
    if nans:
        tracer.observer.on_use(Use(kind, site, nans, BadValue.NAN))


def _is_a_test(call: Call, tensor: Tensor) -> bool:
    """Return whether a call looks for bad values, or compares one number as a sampler does to reject it."""
    if call.op.spec.compares:
        return tensor.numel() == 1 or _tested_for(call) is not None
    return call.op.spec.tests_finiteness


def _tested_for(call: Call) -> _Sought | None:
    """Return the bad value that a call tests for. `isfinite` arrives as `x == x` and `x.abs() != inf`."""
    if call.op.name not in ("eq", "ne"):
        return call.op.spec.detects
    left, right = call.args[:2]
    if isinstance(right, Tensor):
        return "nan" if floats(right) is not None and left.is_set_to(right) else None
    return "inf" if isinstance(right, float) and math.isinf(right) else None


def _holding(tracer: Tracer, tensor: Tensor, sought: _Sought) -> list[Flow]:
    """Return the computed flows that are NaN, or that are infinite, in a tensor."""
    values = floats(tensor)
    if values is None:
        return []
    where = values.isnan() if sought == "nan" else values.isinf()
    shares = tracer.labels.shares(values, values)
    return [flow for flow, mask in shares if flow.is_computed and (mask & where).any()]


def _mark(tracer: Tracer, output: Tensor, flows: list[Flow], derived_by: Derived) -> None:
    if flows and floats(output) is None and (values := readable(output)) is not None:
        tracer.labels.label_all(values, flows, derived_by)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
