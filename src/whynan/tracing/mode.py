"""The dispatch mode that sees every op.

A clean op with clean operands costs one scan of its result and one entry on the tape. This is the hot
path of the whole tool, so the scan of a dense CPU tensor is written out here. Anything else, and any
result whose sum is not finite, goes to `values.all_finite`, which has the last word.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from whynan import faults
from whynan.events.listener import captures_a_graph
from whynan.graph.calls import Call, detached, returned_tensors, size_of
from whynan.graph.sites import Site
from whynan.ops.traits import BY_ID, Op, op_for
from whynan.torch_internals.autograd import ENGINE_CODE, current_node
from whynan.torch_internals.dispatch import (
    has_other_modes,
    has_wrapper,
    is_exporting,
    mode_count,
    recover_mode,
    restore_lazy_keys,
)
from whynan.torch_internals.engine import saves_through_hooks
from whynan.torch_internals.redispatch import numbers_as_tensors
from whynan.tracing import float8, propagation, refusals, special_ops, unscanned_updates
from whynan.tracing.thread import TracedThread
from whynan.tracing.tracer import Tracer, tick
from whynan.values import CHECKED, FLOAT8, all_finite

# These are looked up once, since the handler runs for every op.
_DETACH = torch.ops.aten.detach.default
_DROPOUT = torch.ops.aten.native_dropout.default
_TIMES_MASK = torch.ops.aten.native_dropout_backward.default
_NO_KEYWORDS: dict[str, Any] = {}
_known_op = BY_ID.get
_make = tuple.__new__
_frame = sys._getframe
_sum = torch.sum
_grad_enabled = torch.is_grad_enabled


class TracingMode(TracedThread):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._labelled = tracer.labels.by_storage.entries

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = _NO_KEYWORDS
    ) -> Any:
        try:
            # The modes that are still on the stack lie beneath this one. NotImplemented would skip them.
            if mode_count() and (is_exporting() or (has_wrapper(types) and has_other_modes())):
                return func(*args, **kwargs)
            if types and has_wrapper(types):
                self.tracer.witnesses.note()
                return NotImplemented
            op = _known_op(id(func)) or op_for(func)
            if op.may_redispatch:
                restore_lazy_keys()
            makes_nodes = _grad_enabled()
            if (op.only_views and not makes_nodes) or func is _DETACH or self.tracer.is_closed:
                return op.run(*args, **kwargs)
            if self.nodes.newest is not None:
                self.nodes.tag_newest()
            try:
                frame = _frame(1)
            except faults.ours(ValueError):  # A device's backward thread has no Python frames.
                frame = None
            if self.unscanned is not None:
                if frame is not None and frame.f_globals.get("__package__") == "torch.optim":
                    return special_ops.run_unseen(op, args, kwargs)
                unscanned_updates.end(self)
            if frame is None or frame.f_code is ENGINE_CODE:
                if op.is_plain and not makes_nodes and self.backward is not None:
                    return self._run_backward_op(op, args, kwargs)
                site = self.formula_site(op, current_node(), tick())
            else:
                site = self.site(op, frame)
                if makes_nodes and (op.is_custom or saves_through_hooks()):
                    self.tracer.witnesses.note()
            if args and not getattr(args[0], "is_cpu", True):
                if captures_a_graph():
                    return special_ops.run_unseen(op, args, kwargs)
                if op.may_assert and (self._labelled or op.spec.asserts_values):
                    refusals.raise_in_place_of_an_assert(self.tracer, Call(site, args, kwargs, None))
                if func is _DROPOUT:
                    return self._run_dropout(site, args, makes_nodes)
            if op.is_plain:
                return self._run_plain_op(site, args, kwargs, makes_nodes)
            if op.only_views and not self._labelled:
                result = op.run(*args, **kwargs)
                self.nodes.note_simple(result, site)
                return result
            return special_ops.run(self, site, args, kwargs)
        except faults.ours(RuntimeError, TypeError):
            if (tensors := numbers_as_tensors(func, args)) is None:
                raise
        return func(*tensors, **kwargs)

    def _run_plain_op(
        self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], makes_nodes: bool
    ) -> Any:
        """Run an op that only returns new tensors, and record it."""
        try:
            result = site.op.run(*args, **kwargs)
        except faults.ours(Exception):
            self.tracer.note_bad_read(Call(site, args, kwargs, None))
            raise
        if makes_nodes:
            self.nodes.note_simple(result, site)
        self._record(site, args, kwargs, result)
        return result

    def _run_dropout(self, site: Site, args: tuple[Any, ...], makes_nodes: bool) -> Any:
        """Run an accelerator's dropout, and record it as a product with its mask, which can be run again."""
        values, chance, is_training = args
        result, mask = results = site.op.run(*args)
        site = site._replace(op=op_for(_TIMES_MASK))
        if makes_nodes:
            self.nodes.note(results, site)
        scale = 1.0 if is_training is False else 0.0 if chance == 1 else 1 / (1 - chance)
        self._record(site, (values, mask, scale), _NO_KEYWORDS, result)
        return results

    def _run_backward_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a plain op of one of autograd's formulas.

        Most ops of a traced pass come here. While all is finite, neither a `Site` nor a `Call` is built:
        the tape gets their parts, and builds them only if someone asks.
        """
        result, tracer = op.run(*args, **kwargs), self.tracer
        try:
            if not (self._labelled and tracer.labels.any_labelled(args)):
                if type(result) is Tensor and result.is_cpu:
                    # The operands are known to be finite, so some results need no scan.
                    total = 0.0 if op.keeps_finite and not result.is_complex() else _sum(result).item()
                    kept, size, finite = result.data, result.nbytes, total - total == 0
                else:
                    kept, size, finite = _scan(op, result)
                if finite:
                    # Autograd copies a gradient that anything else refers to, so only aliases are kept.
                    operands = tuple([arg.data if isinstance(arg, Tensor) else arg for arg in args])
                    deferred = (self._backward_call, op, current_node(), tick(), operands, kwargs, kept)
                    tracer.tape.add_backward_op(deferred, size)
                    return result
        except faults.ours(Exception):  # The tensor is of an unusual kind, which `_record` can deal with.
            pass
        self._record(self.formula_site(op, current_node(), tick()), args, kwargs, result)
        return result

    def _backward_call(self, op: Op, node: Any, clock: int, *parts: Any) -> Call:
        return Call(self.formula_site(op, node, clock), *parts).aliased()

    def _record(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Scan a plain op's result, pass labels on if anything is bad, and put the call on the tape."""
        tracer = self.tracer
        try:
            if type(result) is Tensor and result.dtype in CHECKED:
                try:
                    kept, size = result.data, result.nbytes
                    if site.op.keeps_finite and tracer.labels.vouches_for(args):
                        finite = True
                    else:
                        total = _sum(result).item() if result.is_cpu else math.nan
                        finite = total - total == 0 or all_finite([kept])
                except faults.ours(RuntimeError):  # It is not a dense tensor.
                    kept, size, finite = _scan(site.op, result)
            else:
                kept, size, finite = _scan(site.op, result)
                finite = finite and getattr(result, "dtype", None) not in FLOAT8  # It is looked at below.
                if site.op.spec.to_python and not tracer.labels.any_labelled(args):
                    tracer.observer.on_sound_read(site)
            if site.op.spec.transfers and (site.op.moves or "device" in kwargs):
                tracer.batches.pass_on(args[0], result)
            operands = tuple([arg.data if isinstance(arg, Tensor) else arg for arg in args])
            tape = tracer.tape
            call = _make(Call, (site, operands, kwargs, kept, None, size + tape.overhead))
            is_involved = not finite or (self._labelled and tracer.labels.any_labelled(args))
            if is_involved and not float8.follow(self, call, args):
                propagation.follow(self, call, finite, args)
            tape.add(call)
        except faults.ours(Exception) as error:
            tracer.note_fault(f"follow {site.op.name}", error)


def _scan(op: Op, result: Any) -> tuple[Any, int, bool]:
    """Return an alias of any result, its size in bytes, and whether it is finite."""
    kept = detached(result)
    outputs = returned_tensors(op, kept)
    return kept, size_of(outputs), all_finite(outputs)


@contextlib.contextmanager
def trace_this_thread(tracer: Tracer) -> Iterator[TracedThread]:
    """Trace the running thread for the length of a block. A tracer that was on it waits meanwhile."""
    outer, mode = recover_mode(), TracingMode(tracer)
    if outer is not None:
        outer.nodes.tag_newest()
        outer.remove()
        mode.scope, mode.backward = outer.scope, outer.backward
    tracer.witnesses.traced[threading.current_thread()] = None
    tracer.witnesses.latest()  # The tracer's own hooks are older than any graph that it sees.
    mode.push()
    try:
        yield mode
    finally:
        recover_mode()
        mode.remove()
        mode.nodes.tag_newest()
        if outer is not None and not outer.tracer.is_closed:
            outer.push()
