"""Subscribing a listener, which installs the hooks that its events need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from torch.optim import Optimizer

from whynan.events import backward, loaders, modules, scalers, updates
from whynan.events.listener import Listener, hearing, subscribers
from whynan.torch_internals.patching import Shared, lock

_BACKWARD_EVENTS = ("before_backward", "backward_ended", "after_backward")
_UPDATE_EVENTS = ("before_update", "allows", "after_update")
_HOOKS: dict[str, tuple[Shared, ...]] = {
    **dict.fromkeys(_BACKWARD_EVENTS + _UPDATE_EVENTS, (backward.HOOK, scalers.HOOK)),
    "scaler_updated": (scalers.HOOK,),
    "optimizer_created": (updates.CREATION_HOOK,),
    "enter_module": (modules.HOOK,),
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
    """A listener's place among the subscribers, from its construction until `cancel`."""

    def __init__(self, listener: Listener) -> None:
        self._listener: Listener | None = listener
        self._needs = needs = _needs(cast(Any, type(listener)))
        self._optimizers: Sequence[Optimizer | None] = ()
        if needs.hears_updates:
            self._optimizers = [None] if listener.optimizers is None else list(listener.optimizers)
        with lock:
            for hook in needs.hooks:
                hook.acquire()
            for optimizer in self._optimizers:
                updates.hook(optimizer)
            for event in needs.events:
                subscribers[event] += (listener,)

    def cancel(self) -> None:
        """Stop the events, and remove each hook that no other listener needs. A second call does nothing."""
        listener, self._listener = self._listener, None
        if listener is None:
            return
        with lock:
            for event in self._needs.events:
                subscribers[event] = tuple([each for each in subscribers[event] if each is not listener])
            for optimizer in self._optimizers:
                updates.unhook(optimizer)
            for hook in self._needs.hooks:
                hook.release()
        self._optimizers = ()
        if "before_backward" in self._needs.events and not hearing("before_backward"):
            scalers.forget_scaler()  # Its `update` may now go unseen.


@contextlib.contextmanager
def subscribed(listener: Listener) -> Iterator[None]:
    subscription = Subscription(listener)
    try:
        yield
    finally:
        subscription.cancel()
