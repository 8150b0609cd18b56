"""Seeing a step's backward passes and updates, and vetoing an update."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.errors import NonFiniteError, hide_own_frames
from whynan.recording.layers import parameters_of
from whynan.torch_internals.compiling import never_compiled, passing_through, swap_compiler
from whynan.torch_internals.patching import Function, Patches, Wrap
from whynan.torch_internals.training import add_step_hooks, remove_step_hooks
from whynan.tracing.hooks.optimizers import is_closure

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def before_backward(self, losses: list[Tensor], scaler: GradScaler | None) -> None:
        """`losses` are as the user computed them, before `scaler` multiplied them."""

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """`optimizer.step` was called. Its closure, if any, has yet to run."""

    def allows(self, optimizer: Optimizer, scaler: GradScaler | None) -> bool:
        """The gradients are complete: may the update go ahead? Asked again after each closure call.

        It is asked too where `scaler` has left the update out.
        """

    def after_update(self, optimizer: Optimizer) -> None: ...


class Hooks:
    """Tells a listener what this thread's step does, between `install` and `remove`.

    A veto hides the gradients while the optimizer runs, so that it touches neither weights nor
    state. They are put back afterwards, for whatever else the step does with them.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._optimizers: Sequence[Optimizer] = ()
        self._patches = Patches()
        self._thread: int | None = None
        self._in_backward = False
        self._backward_passes = 0
        self._depth = 0  # of `step` calls: the hooks fire again when a subclass calls `super().step()`
        self._asked = False
        self._scaled: tuple[list[Tensor], GradScaler] | None = None
        self._stepping_scaler: GradScaler | None = None
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._compiler: Any = None
        self._diversions = [
            (torch.autograd, "backward", _diverting(self._backward)),
            (GradScaler, "scale", _diverting(self._scale)),
            (GradScaler, "step", _diverting(self._scaler_step)),
        ]

    def install(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._thread = optimizers, threading.get_ident()
        for diversion in self._diversions:
            self._patches.wrap(*diversion)
        for optimizer in optimizers:
            add_step_hooks(optimizer, self._on_step, self._on_stepped)

    def remove(self) -> None:
        for optimizer in self._optimizers:
            remove_step_hooks(optimizer)
        self._optimizers, self._thread, self._scaled, self._depth = (), None, None, 0
        self._compiler = None
        self._patches.undo()
        self._reveal_gradients()

    @never_compiled
    def _backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing runs a backward inside a backward.
        if self._in_backward or threading.get_ident() != self._thread:
            return backward(tensors, *args, **kwargs)
        (losses, scaler), self._scaled = self._scaled or (_scalars(tensors), None), None
        self._listener.before_backward(losses, scaler)
        self._backward_passes += 1
        self._in_backward = True
        try:
            result = backward(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        self._listener.after_backward()
        return result

    @never_compiled
    def _scale(self, scale: Function, scaler: GradScaler, outputs: Any) -> Any:
        if threading.get_ident() == self._thread and scaler.is_enabled():
            self._scaled = _scalars(outputs), scaler
        return scale(scaler, outputs)

    @passing_through
    def _scaler_step(
        self, step: Function, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (scaler.is_enabled() and optimizer in self._optimizers):
            return step(scaler, optimizer, *args, **kwargs)
        self._stepping_scaler, self._asked = scaler, False
        try:
            result = step(scaler, optimizer, *args, **kwargs)
            if not self._asked:
                self._ask(optimizer, hide=False)
        finally:
            self._stepping_scaler = None
        return result

    @passing_through
    def _on_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        arguments = self._enter_step(optimizer, args, kwargs)
        if self._hidden and self._depth == 1:
            # torch.compile would find no op in an update without gradients, and give up on it for good.
            self._compiler = swap_compiler(None)
        return arguments

    @passing_through
    def _on_stepped(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._compiler is not None and self._depth == 1:
            self._compiler = swap_compiler(self._compiler)
        self._leave_step(optimizer)

    @never_compiled
    def _enter_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        self._depth += 1
        if self._depth > 1:
            return None
        self._listener.before_update(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._checked(kwargs["closure"], optimizer)}
        if len(args) > 1 and is_closure(args[1]):  # args[0] is the optimizer
            return (args[0], self._checked(args[1], optimizer), *args[2:]), kwargs
        self._ask(optimizer)
        return None

    @never_compiled
    def _leave_step(self, optimizer: Optimizer) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._reveal_gradients()
            self._listener.after_update(optimizer)

    def _checked(self, closure: Function, optimizer: Optimizer) -> Function:
        last_loss: list[Any] = []
        vetoed = False

        @passing_through
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal vetoed
            if not vetoed:
                passes = self._backward_passes
                loss = closure(*args, **kwargs)
                if (args or kwargs) and self._backward_passes == passes:  # it was asked for the loss alone
                    return loss
                vetoed = not self._ask(optimizer)
                # A line search goes on after a veto, and crashes on a NaN: it gets the last good loss.
                if not (vetoed and last_loss):
                    last_loss[:] = [loss]
            return last_loss[0]

        return checked_closure

    @never_compiled
    def _ask(self, optimizer: Optimizer, *, hide: bool = True) -> bool:
        self._asked = True
        if self._listener.allows(optimizer, self._stepping_scaler):
            return True
        for parameter in parameters_of(optimizer) if hide else ():
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None
        return False

    def _reveal_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient


def _scalars(tensors: Any) -> list[Tensor]:
    """The losses among backward's arguments. Anything larger is an activation, which may hold a mask."""
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [tensor for tensor in listed if isinstance(tensor, Tensor) and tensor.numel() == 1]


def _diverting(handler: Function) -> Wrap:
    @functools.lru_cache(maxsize=1)  # the hooks go in and out at every step
    def wrap(original: Function) -> Function:
        @passing_through
        def diverted(*args: Any, **kwargs: Any) -> Any:
            try:
                return handler(original, *args, **kwargs)
            except NonFiniteError as error:
                hide_own_frames(error)
                raise

        return diverted

    return wrap
