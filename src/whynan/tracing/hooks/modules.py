"""Around a module call: the path of running modules, the batch, and the buffers afterwards."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from typing import Any

from torch import nn

from whynan.graph.calls import Call
from whynan.graph.sites import Scope
from whynan.ops.traits import pseudo_op
from whynan.results.finding import BadValue
from whynan.torch_internals import entry_points
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.batches import tensors_in
from whynan.tracing.hooks.active import active_mode
from whynan.tracing.hooks.weights import check_models, check_state, named, note_unwritten
from whynan.tracing.mode import TracingMode
from whynan.tracing.origins import Batch, Flow

_KEEP = pseudo_op("model")
_make = tuple.__new__
MAX_CALLERS = 16
"""How many frames are searched for the module that a call belongs to."""


def install(patches: Patches) -> None:
    entry_points.wrap_module_call(patches, _around)


def _around(call: Function) -> Function:
    def module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if mode is None:
            return call(module, *args, **kwargs)
        outer = mode.scope
        if outer is None and mode.backward is None and not mode.fetching:
            return _outermost(mode, call, module, args, kwargs)
        first_run = mode.checkpoint_site() if outer is None else None
        mode.scope = _make(Scope, (weakref.ref(module), first_run.scope if first_run else outer))
        try:
            return call(module, *args, **kwargs)
        finally:
            mode.scope = outer

    return module_call


def _outermost(mode: TracingMode, call: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
    tracer, owner, is_new_model = mode.tracer, None, False
    with tracer.guarded("look at a model's input"):
        owner = _owner(module)
        model = module if owner is None else owner
        is_new_model = id(model) not in tracer.names.models
        tracer.names.models[id(model)] = model
        inputs = [t for t in tensors_in((args, kwargs), depth=3) if not t.is_nested and t.dim()]
        batch = tracer.batches.identify(inputs, tracer.tick())
        # A loss module, or the second half of a model, goes on with the batch that is running.
        if batch or not any(tensor.grad_fn is not None for tensor in inputs[:1]):
            mode.batch = batch or (Batch(len(inputs[0])) if inputs else None)
    check_models(mode)
    began, before = tracer.tick(), tracer.bad_results
    mode.scope = Scope(weakref.ref(module), None if owner is None else Scope(weakref.ref(owner), None))
    try:
        result = call(module, *args, **kwargs)
    finally:
        mode.scope = None
    # Scopes are weak, but in `Net()(x).backward()` the paths are still wanted a moment later.
    tracer.tape.add(Call(mode.site(_KEEP, None), (module,), {}, None, None, tracer.tape.least_size))

    if is_new_model and tracer.labels.by_storage:
        with tracer.guarded("look at a model's weights"):
            note_unwritten(mode, module)

    def is_new(flow: Flow) -> bool:  # -inf in a buffer is a cached mask
        return flow.is_computed and flow.value != BadValue.NEG_INF and flow.site.clock > began

    if tracer.bad_results != before:
        check_state(
            mode, "buffer", (named(mode, buffer, "buffer") for buffer in nn.Module.buffers(module)), is_new
        )
    return result


def _owner(module: nn.Module) -> nn.Module | None:
    """The outermost module whose methods, such as `training_step` or `generate`, are calling `module`."""
    owner = None
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), MAX_CALLERS):
        if frame.f_code.co_varnames[:1] == ("self",) and not entry_points.is_module_call(frame.f_code):
            caller = frame.f_locals.get("self")
            if _holds(caller, module if owner is None else owner):
                owner = caller
    return owner


def _holds(holder: Any, module: nn.Module) -> bool:
    if holder is module or not issubclass(type(holder), nn.Module):  # isinstance would wake lazy proxies
        return False
    return hasattr(holder, "training") and any(each is module for each in holder.modules())
