"""What one traced thread is in the middle of, and the site of whatever it does now."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from whynan.events.listener import Backward, Update
from whynan.graph.scopes import Scope
from whynan.graph.sites import Site
from whynan.ops.traits import Op
from whynan.results.finding import Phase
from whynan.torch_internals.autograd import ENGINE_CODE, current_node
from whynan.torch_internals.dispatch import Mode, innermost_mode, is_exporting, is_redispatching, recover_mode
from whynan.torch_internals.entry_points import optimizer_depth
from whynan.torch_internals.patching import Function, Wrap
from whynan.tracing.node_log import SITE
from whynan.tracing.nodes import NodeSites, TracedBackward
from whynan.tracing.origins import Origin
from whynan.tracing.tracer import Tracer, tick
from whynan.weak_maps import WeakMap

_make = tuple.__new__  # This builds a NamedTuple without the cost of its constructor.


class TracedThread(Mode):
    """The state of one thread. It is a dispatch mode, so torch carries it to a device's backward thread."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer
        self.nodes = NodeSites(tracer.node_log, tracer.witnesses)
        self.scope: Scope | None = None
        """The innermost module that is running."""
        self.backward: TracedBackward | None = None
        """The innermost backward pass that is running."""
        self.passes: WeakMap[Backward, TracedBackward] = WeakMap()
        self.started_by: tuple[CodeType | None, int] = (None, 0)
        """The user's line that started this thread's work. It stands in where no user code is running."""
        self.hook_site: Site | None = None
        """Where the built-in function that is running as a hook was registered."""
        self.is_loading = False
        """Whether a DataLoader is fetching a batch."""
        self.update: Update | None = None
        """The optimizer update that began last, until it ends. It stays set if that raises."""
        self.update_origins: dict[object, Origin] = {}
        """The origins that this update has made, by their keys."""
        self.unscanned: tuple[Site, Optimizer] | None = None
        """An update whose ops are let through, and whose results have yet to be scanned."""

    def site(self, op: Op, frame: FrameType | None) -> Site:
        """Return the site of something that `frame` is doing now."""
        tracer = self.tracer
        if frame is None or frame.f_code is ENGINE_CODE:
            return self.formula_site(op, current_node(), tick())
        code, offset, library, direct, caller = tracer.user_code.locate(frame)
        forward = self._being_differentiated(frame) if self.backward else None
        if code is None and self.hook_site is not None:
            code, offset = self.hook_site.code, self.hook_site.offset
        elif code is None and forward is None:
            first_run = self.checkpoint_site()
            code, offset = (first_run.code, first_run.offset) if first_run else self.started_by
        step = tracer.steps.finished
        return _make(Site, (op, code, offset, library, direct, self.scope, tick(), step, forward, caller))

    def formula_site(self, op: Op, node: Any, clock: int) -> Site:
        """Return the site of an op in one of autograd's own formulas, which has no Python frame."""
        forward = node and (node.metadata.get(SITE) or self.nodes.site_of(node, self.backward))
        return _make(Site, (op, None, 0, None, False, None, clock, self.tracer.steps.finished, forward, None))

    def checkpoint_site(self) -> Site | None:
        """Return where a reentrant checkpoint was called, if the backward pass is running its code again."""
        node = current_node() if self.backward else None
        if node is None or not node.name().endswith("CheckpointFunctionBackward"):
            return None
        return self.nodes.site_of(node, self.backward)

    def _being_differentiated(self, frame: FrameType) -> Site | None:
        """Return the forward site whose derivative Python code inside a backward pass is computing.

        A checkpoint's recomputation also runs with a current node, but is a forward pass, and gets None.
        """
        node = current_node()
        if node is None or self.backward is None:
            return None
        if torch.is_grad_enabled() and self.backward.is_recomputing(frame):
            return None
        return self.nodes.site_of(node, self.backward)

    def phase(self, site: Site) -> Phase:
        if self.is_loading:
            return "data"
        if site.node is not None:
            return "backward"
        if self.update is None or self.scope is not None or self.backward is not None:
            return "forward"
        in_closure = self.update.has_closure and torch.is_grad_enabled()
        return "optimizer" if not in_closure and optimizer_depth() else "forward"


def traced_thread(*, even_in_export: bool = False) -> TracedThread | None:
    """Return the state of the running thread, or None if it is not traced.

    An export is not traced. Its tensors have no values, and a mere look at a size would fix that size.
    A call that a `__torch_function__` sends on has been through its hook already.
    """
    if torch.compiler.is_dynamo_compiling() or is_redispatching():
        return None
    thread: TracedThread | None = recover_mode()
    if thread is None or thread.tracer.is_closed:
        return None
    return thread if even_in_export or not is_exporting() else None


def leave_closed_tracer() -> None:
    """Take the mode of a tracer that has ended off this thread. Only the thread itself can do that."""
    if (thread := innermost_mode()) is not None and thread.tracer.is_closed and current_node() is None:
        thread.remove()


def while_tracing(hook: Callable[..., Any]) -> Wrap:
    """Turn `hook(thread, original, *args, **kwargs)` into a wrapper that untraced threads pass through."""

    @functools.wraps(hook)
    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            thread = traced_thread()
            return original(*args, **kwargs) if thread is None else hook(thread, original, *args, **kwargs)

        return wrapper

    return make_wrapper
