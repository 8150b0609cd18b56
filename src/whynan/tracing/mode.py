"""The handler that sees every op. A clean op with clean operands costs one scan and one note here."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from whynan.graph.calls import Call, detached, returned_tensors, size_of
from whynan.graph.sites import Scope, Site
from whynan.ops.traits import BY_ID, Op, op_for
from whynan.results.finding import Phase
from whynan.torch_internals.autograd import ENGINE_CODE, current_node, next_node_number
from whynan.torch_internals.dispatch import Mode, has_wrapper, restore_lazy_keys
from whynan.torch_internals.entry_points import OPTIMIZER_STEP_CODE
from whynan.tracing import effects, propagation
from whynan.tracing.graph import SITE, BackwardPass, NodeSites
from whynan.tracing.origins import Batch, Origin
from whynan.values import CHECKED, all_finite

if TYPE_CHECKING:
    from whynan.tracing.tracer import Tracer

# Looked up once: this module runs for every op.
_DETACH = torch.ops.aten.detach.default
_NO_KEYWORDS: dict[str, Any] = {}
_known_op = BY_ID.get
_make = tuple.__new__
_frame = sys._getframe
_sum = torch.sum
_grad_enabled = torch.is_grad_enabled


class TracingMode(Mode):
    """One thread's tracing, and what that thread is in the middle of."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer
        self.nodes = NodeSites()
        self.scope: Scope | None = None
        self.backward: BackwardPass | None = None
        self.batch: Batch | None = None
        self.started_by: tuple[CodeType | None, int] = (None, 0)
        """The user's line that started this thread's work. It stands in where no user code runs."""
        self.fetching = False
        self.stepping = False
        self.has_closure = False
        self.failed_updates: dict[object, Origin] = {}
        """The origins that the running optimizer step has made."""
        self._labelled = tracer.labels.by_storage.data  # type: ignore[attr-defined]

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = _NO_KEYWORDS
    ) -> Any:
        if types and has_wrapper(types):
            return NotImplemented
        op = _known_op(id(func)) or op_for(func)
        if op.may_redispatch:
            restore_lazy_keys()
        records = _grad_enabled()
        if (op.only_views and not records) or func is _DETACH or self.tracer.closed:
            return op.run(*args, **kwargs)
        if self.nodes.newest is not None:
            self.nodes.tag_newest()
        try:
            frame = _frame(1)
        except ValueError:  # a device's backward thread
            frame = None
        if frame is None or frame.f_code is ENGINE_CODE:
            if op.is_plain and not records and self.backward is not None:
                return self._step_of_a_formula(op, args, kwargs)
            site = self._formula_site(op, current_node(), self.tracer.tick())
        else:
            site = self.site(op, frame)
        if op.is_plain:
            return self._compute(site, args, kwargs, records)
        if op.only_views and not self._labelled:
            result = op.run(*args, **kwargs)
            self.nodes.newest = (result, site, next_node_number())
            return result
        return effects.run(self, site, args, kwargs)

    def _compute(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], records: bool) -> Any:
        try:
            result = site.op.run(*args, **kwargs)
        except Exception:
            self.tracer.note_contact(Call(site, args, kwargs, None))
            raise
        if records:
            self.nodes.newest = (result, site, next_node_number())
        self._look(site, args, kwargs, result)
        return result

    def _step_of_a_formula(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Most ops are these. While all is finite, not even their site is worked out."""
        result, tracer = op.run(*args, **kwargs), self.tracer
        try:
            if not (self._labelled and tracer.labels.any_labelled(args)):
                # The operands have all been scanned, so some results need no scan.
                if type(result) is Tensor and result.is_cpu:
                    total = 0.0 if op.keeps_finite else _sum(result).item()
                    kept, size, finite = result.data, result.nbytes, total - total == 0
                else:
                    kept, size, finite = _scan(op, result)
                if finite:
                    passing = (self._call_in_passing, op, current_node(), tracer.tick(), args, kwargs, kept)
                    tracer.tape.add_passing(passing, size)
                    return result
        except Exception:  # an unusual tensor, which the long way knows
            pass
        self._look(self._formula_site(op, current_node(), tracer.tick()), args, kwargs, result)
        return result

    def _call_in_passing(self, op: Op, node: Any, clock: int, *parts: Any) -> Call:
        return Call(self._formula_site(op, node, clock), *parts).aliased()

    def _look(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        tracer = self.tracer
        try:
            if type(result) is Tensor and result.is_cpu and result.dtype in CHECKED:
                try:
                    kept, size, total = result.data, result.nbytes, _sum(result).item()
                    finite = total - total == 0 or all_finite([kept])
                except RuntimeError:  # not a dense tensor
                    kept, size, finite = _scan(site.op, result)
            else:
                kept, size, finite = _scan(site.op, result)
            operands = tuple([arg.data if isinstance(arg, Tensor) else arg for arg in args])
            tape = tracer.tape
            call = _make(Call, (site, operands, kwargs, kept, None, size + tape.least_size))
            if not finite or (self._labelled and tracer.labels.any_labelled(args)):
                propagation.follow(self, call, finite, args)
            tape.add(call)
        except Exception as error:
            tracer.note_fault(f"follow {site.op.name}", error)

    def site(self, op: Op, frame: FrameType | None) -> Site:
        """The site of something that `frame` is doing now."""
        tracer = self.tracer
        if frame is None or frame.f_code is ENGINE_CODE:
            return self._formula_site(op, current_node(), tracer.tick())
        code, offset, library, direct = tracer.user_code.locate(frame)
        forward = self._differentiating(frame) if self.backward else None
        if code is None and forward is None:
            first_run = self.checkpoint_site()
            code, offset = (first_run.code, first_run.offset) if first_run else self.started_by
        return _make(
            Site, (op, code, offset, library, direct, self.scope, tracer.tick(), tracer.step, forward)
        )

    def checkpoint_site(self) -> Site | None:
        """Where a reentrant checkpoint was called, if the backward pass is now running its code again."""
        node = current_node() if self.backward else None
        if node is None or not node.name().endswith("CheckpointFunctionBackward"):
            return None
        site: Site = node.metadata.get(SITE) or self.nodes.recover(node, self.backward)
        return site

    def _formula_site(self, op: Op, node: Any, clock: int) -> Site:
        forward = node and (node.metadata.get(SITE) or self.nodes.recover(node, self.backward))
        return _make(Site, (op, None, 0, None, False, None, clock, self.tracer.step, forward))

    def _differentiating(self, frame: FrameType) -> Site | None:
        """For Python code inside a backward pass: the op whose derivative it is, unless it recomputes."""
        node = current_node()
        if node is None or self.backward is None or (_grad_enabled() and self.backward.is_recomputing(frame)):
            return None
        forward: Site = node.metadata.get(SITE) or self.nodes.recover(node, self.backward)
        return forward

    def phase(self, site: Site) -> Phase:
        if self.fetching:
            return "data"
        if site.node is not None:
            return "backward"
        in_closure = (
            self.scope is not None or self.backward is not None or (self.has_closure and _grad_enabled())
        )
        return "optimizer" if self.stepping and not in_closure and optimizer_depth() else "forward"


def _scan(op: Op, result: Any) -> tuple[Any, int, bool]:
    """An alias of any result, its size, and whether it is finite."""
    kept = detached(result)
    outputs = returned_tensors(op, kept)
    return kept, size_of(outputs), all_finite(outputs)


def optimizer_depth() -> int:
    """How many optimizer steps surround the caller. Hooks cannot tell: an exception skips the second."""
    depth = 0
    frame: FrameType | None = _frame()
    while frame is not None:
        depth += frame.f_code is OPTIMIZER_STEP_CODE
        frame = frame.f_back
    return depth
