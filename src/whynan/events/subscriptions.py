"""Subscribing a listener, which installs the hooks that its events need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from torch.optim import Optimizer

from whynan.events import backward, compiled, loaders, modules, numbers, scalers, updates
from whynan.events.listener import Listener, hearing, subscribers
from whynan.torch_internals.patching import Shared, lock

_BACKWARD_EVENTS = ("before_backward", "stand_in_for_backward", "backward_ended", "after_backward")
_UPDATE_EVENTS = ("before_update", "allows", "after_update")
_HOOKS: dict[str, tuple[Shared, ...]] = {
    **dict.fromkeys(_BACKWARD_EVENTS + _UPDATE_EVENTS, (backward.HOOK, scalers.HOOK)),
    "capturing": (),
    "scaler_updated": (scalers.HOOK,),
    "optimizer_created": (updates.CREATION_HOOK,),
    "optimizer_loaded": (updates.LOAD_HOOK,),
    "enter_module": (modules.HOOK,),
    "call_model": (modules.MODEL_HOOK,),
    "bad_number_read": (numbers.HOOK,),
    "finite_number_read": (numbers.HOOK,),
    "test_flipped": (numbers.HOOK,),
    "before_compiled_call": (compiled.HOOK,),
    "next_batch": (loaders.BATCH_HOOK,),
    "fetch_samples": (loaders.FETCH_HOOK,),
    "worker_main": (loaders.WORKER_HOOK,),
}
"""The hooks that each event needs."""


class _Needs(NamedTuple):
    events: list[str]
    hooks: list[Shared]
    hears_updates: bool


@functools.cache
def _needs(kind: type[Listener]) -> _Needs:
    events = [event for event in _HOOKS if getattr(kind, event) is not getattr(Listener, event)]
    hooks = list(dict.fromkeys(hook for event in events for hook in _HOOKS[event]))
    if kind.follows_indices:
        hooks.append(loaders.INDEX_HOOK)
    return _Needs(events, hooks, not set(events).isdisjoint(_UPDATE_EVENTS))


class Subscription:
    """A listener's place among the subscribers, from `start` until `cancel`. It can be started again.

    A signal handler's exception can interrupt either. A further `cancel` then finishes the job.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._needs = _needs(cast(Any, type(listener)))
        self._optimizers: Sequence[Optimizer | None] = ()
        self._is_started = False

    def start(self) -> None:
        listener, needs, self._is_started = self._listener, self._needs, True
        if needs.hears_updates:
            self._optimizers = [None] if listener.optimizers is None else list(listener.optimizers)
        with lock:
            for hook in needs.hooks:
                hook.acquire(self)
            for optimizer in self._optimizers:
                updates.hook(optimizer, self)
            for event in needs.events:
                subscribers[event] += (listener,)

    def cancel(self) -> None:
        """Stop the events, and remove each hook that no other listener needs."""
        if not self._is_started:
            return
        with lock:
            for event in self._needs.events:
                subscribers[event] = tuple(
                    [each for each in subscribers[event] if each is not self._listener]
                )
            for optimizer in self._optimizers:
                updates.unhook(optimizer, self)
            for hook in self._needs.hooks:
                hook.release(self)
        if "before_backward" in self._needs.events and not hearing("before_backward"):
            scalers.forget_scaler()  # Its `update` may now go unseen.
        self._optimizers, self._is_started = (), False


@contextlib.contextmanager
def subscribed(listener: Listener) -> Iterator[None]:
    subscription = Subscription(listener)
    try:
        subscription.start()
        yield
    finally:
        subscription.cancel()
