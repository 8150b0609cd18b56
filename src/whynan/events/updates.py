"""The hooks around each optimizer update, and the veto.

A veto hides the gradients while the optimizer runs, so that it touches neither the weights nor its
state. They are put back afterwards, for whatever else the step does with them.
"""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.events.listener import Listener, Update, hearing, progress
from whynan.models import parameters_of
from whynan.torch_internals.compiling import never_compiled, passing_through, swap_compiler
from whynan.torch_internals.entry_points import optimizer_depth
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Shared
from whynan.torch_internals.training import add_step_hooks, has_step_hooks, remove_step_hooks

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_hooked: Counter[int] = Counter()
"""How many listeners have asked for each optimizer, by its `id`. That of None stands for all of them."""


@dataclass(eq=False)
class _OpenUpdate:
    """An update that has begun, and what its veto has to undo."""

    update: Update
    depth: int
    hidden: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Parameters, and the gradients that were taken from them."""
    compiler: Any = None
    """What torch.compile was using, while it is turned off."""

    def reveal_gradients(self) -> None:
        while self.hidden:
            parameter, gradient = self.hidden.pop()
            parameter.grad = gradient


@dataclass
class _ThreadUpdates(threading.local):
    running: list[_OpenUpdate] = field(default_factory=list)
    """The outermost comes first. One that raised stays here until the next hook finds it out."""


_thread = _ThreadUpdates()


def hook(optimizer: Optimizer | None) -> None:
    """Put the step hooks on one optimizer, or with None on all.

    Watchers name their optimizers. Global hooks would run ahead of the user's own, would break the graph
    of any other compiled optimizer, and cannot safely be removed while another thread is stepping.
    """
    if not _hooked[id(optimizer)]:
        hooks = (_before_any_step, _after_any_step) if optimizer is None else (_before_step, _after_step)
        add_step_hooks(optimizer, *hooks)
    _hooked[id(optimizer)] += 1


def unhook(optimizer: Optimizer | None) -> None:
    _hooked[id(optimizer)] -= 1
    if not _hooked[id(optimizer)]:
        del _hooked[id(optimizer)]
        remove_step_hooks(optimizer)
    if _thread.running:
        _drop_deeper_than(0 if not _hooked else optimizer_depth())


@never_compiled
def tell_left_out(optimizer: Optimizer, scaler: GradScaler) -> None:
    """Show the listeners the gradients of an update that a GradScaler has not made."""
    update = Update(optimizer=optimizer, scaler=scaler)
    for listener in _hearing("allows", update):
        listener.allows(update)


def _hearing(event: str, update: Update) -> list[Listener]:
    return [listener for listener in hearing(event) if _is_about(listener, update)]


def _is_about(listener: Listener, update: Update) -> bool:
    """Return whether this is the outermost of the running updates that the listener has asked for."""
    if listener.optimizers is None:
        return update.outer is None
    is_inner = update.outer is not None and _is_about(listener, update.outer)
    return update.optimizer in listener.optimizers and not is_inner


@passing_through
def _before_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return None if has_step_hooks(optimizer) else _before_step(optimizer, args, kwargs)


@passing_through
def _after_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not has_step_hooks(optimizer):
        _after_step(optimizer, args, kwargs)


@passing_through
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    running, arguments = _begin(optimizer, args, kwargs)
    if running is not None and running.hidden:
        # torch.compile would find no op in an update without gradients, and give up on it for good.
        running.compiler = swap_compiler(None)
    return arguments


@passing_through
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (running := _end(optimizer)) is not None:
        if running.compiler is not None:
            swap_compiler(running.compiler)
        _tell_ended(running.update)


@never_compiled
def _begin(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_OpenUpdate | None, _Arguments | None]:
    """Start an update. Return it, and the arguments for `step` if its closure had to be wrapped."""
    depth = optimizer_depth()
    _drop_deeper_than(depth - 1)
    if any(each.update.optimizer is optimizer for each in _thread.running):
        return None, None  # The hooks fire again when a subclass calls `super().step()`.
    by_keyword = _is_closure(kwargs.get("closure"))
    by_position = len(args) > 1 and _is_closure(args[1])  # args[0] is the optimizer.
    update = Update(
        optimizer=optimizer,
        scaler=progress.stepping,
        has_closure=by_keyword or by_position,
        outer=_thread.running[-1].update if _thread.running else None,
    )
    progress.reached_optimizer = True
    _thread.running.append(running := _OpenUpdate(update, depth))
    for listener in _hearing("before_update", update):
        listener.before_update(update)
    if by_keyword:
        return running, (args, {**kwargs, "closure": _checked(kwargs["closure"], running)})
    if by_position:
        return running, ((args[0], _checked(args[1], running), *args[2:]), kwargs)
    _ask(running)
    return running, None


@never_compiled
def _end(optimizer: Optimizer) -> _OpenUpdate | None:
    """Return the update that this post-hook ends, if it ends one, with its gradients put back."""
    depth = optimizer_depth()
    _drop_deeper_than(depth)
    last = _thread.running[-1] if _thread.running else None
    if last is None or last.depth != depth or last.update.optimizer is not optimizer:
        return None
    _drop_deeper_than(depth - 1)
    return last


@never_compiled
def _tell_ended(update: Update) -> None:
    for listener in _hearing("after_update", update):
        listener.after_update(update)


def _drop_deeper_than(depth: int) -> None:
    while _thread.running and _thread.running[-1].depth > depth:
        _thread.running.pop().reveal_gradients()


def _is_closure(argument: object) -> bool:
    """Some optimizers' `step` takes the model, which is callable too."""
    return callable(argument) and not isinstance(argument, nn.Module)


def _checked(closure: Function, running: _OpenUpdate) -> Function:
    """Wrap a closure so that the listeners are asked after each call that computes gradients."""
    last_loss: list[Any] = []

    @passing_through
    def checked_closure(*args: Any, **kwargs: Any) -> Any:
        if not running.update.is_vetoed:
            passes = progress.backward_passes
            loss = closure(*args, **kwargs)
            if (args or kwargs) and progress.backward_passes == passes:  # It was asked for the loss alone.
                return loss
            _ask(running)
            # A line search goes on after a veto, and crashes on a NaN. So it gets the last good loss.
            if not (running.update.is_vetoed and last_loss):
                last_loss[:] = [loss]
        return last_loss[0]

    return checked_closure


@never_compiled
def _ask(running: _OpenUpdate) -> None:
    update = running.update
    answers = [listener.allows(update) for listener in _hearing("allows", update)]
    if not all(answers):
        vetoed: Update | None = update
        while vetoed is not None:  # An optimizer that only wraps this one has made no update either.
            vetoed.is_vetoed, vetoed = True, vetoed.outer
        for parameter in parameters_of(update.optimizer):
            if parameter.grad is not None:
                running.hidden.append((parameter, parameter.grad))
                parameter.grad = None


def _wrap_constructor(create: Function) -> Function:
    def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        for listener in hearing("optimizer_created"):
            listener.optimizer_created(optimizer)

    return construct


CREATION_HOOK = Shared.wrapping({Patch.OPTIMIZER_INIT: _wrap_constructor})
