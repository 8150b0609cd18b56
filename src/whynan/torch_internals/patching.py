"""Temporary wrappers around attributes, which several owners can undo in any order."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


@dataclass(eq=False)
class _Slot:
    owner: Any
    name: str
    original: Function
    inherited: bool
    installed: Function
    wraps: list[Wrap]

    def rebuild(self) -> None:
        function = self.original
        for wrap in self.wraps:
            function = wrap(function)
            if getattr(function, "__wrapped__", None) is not self.original:  # a wrapper may be a reused one
                functools.update_wrapper(function, self.original)
        self.installed = function
        if self.inherited and not self.wraps:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, function)

    def is_covered(self) -> bool:
        return _static(self.owner, self.name) is not self.installed


_slots: dict[tuple[int, str], _Slot] = {}


def _static(owner: Any, name: str) -> Any:
    return vars(owner).get(name) or inspect.getattr_static(owner, name)  # the latter is slow


class Patches:
    """A set of wrappers that are undone together.

    A wrapper can outlive `undo` where other code has wrapped or copied it since, so it should
    pass calls straight through once its owner is closed.
    """

    def __init__(self) -> None:
        self._applied: list[tuple[_Slot, Wrap]] = []

    def wrap(self, owner: Any, name: str, make_wrapper: Wrap) -> None:
        """Replace a function or plain method by `make_wrapper(it)`, which may be called more than once."""
        slot = _slots.get((id(owner), name))
        if slot is None or slot.is_covered():
            original = _static(owner, name)
            slot = _Slot(owner, name, original, name not in vars(owner), original, [])
            _slots[id(owner), name] = slot
        slot.wraps.append(make_wrapper)
        slot.rebuild()
        self._applied.append((slot, make_wrapper))

    def undo(self) -> None:
        while self._applied:
            slot, wrap = self._applied.pop()
            slot.wraps.remove(wrap)
            if not slot.is_covered():  # otherwise restoring would tear off someone else's patch
                slot.rebuild()
            if not slot.wraps and _slots.get((id(slot.owner), slot.name)) is slot:
                del _slots[id(slot.owner), slot.name]
