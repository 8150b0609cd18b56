"""Labels through float8 tensors. Torch can hardly compute in those, so each is seen as a float32 copy."""

from __future__ import annotations

from typing import Any

from whynan.graph.calls import Call
from whynan.torch_internals.tensors import readable
from whynan.tracing import propagation
from whynan.tracing.thread import TracedThread
from whynan.values import FLOAT8, all_finite


def follow(thread: TracedThread, call: Call, live_args: tuple[Any, ...]) -> bool:
    """Update the labels after a call that reads or makes a float8 tensor. Return False for any other."""
    narrow = {id(t): t for t in (*call.inputs(), *call.outputs()) if t.dtype in FLOAT8 and readable(t) is t}
    if not narrow:
        return False
    labels, result = thread.tracer.labels, call.result
    copies = {key: tensor.float() for key, tensor in narrow.items()}
    for key, tensor in narrow.items():
        if tensor is not result and (label := labels.label_of(tensor)):
            labels.label_all(copies[key], label.flows)
    wide = call.substituted(lambda _, value: copies.get(id(value), value))
    wide = wide._replace(result=copies.get(id(result), result))
    propagation.follow(thread, wide, all_finite(wide.outputs()), live_args)
    if id(result) in copies and (flows := labels.flows(copies[id(result)])):
        labels.label_all(result, flows)
    return True
