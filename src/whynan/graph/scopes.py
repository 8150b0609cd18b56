"""Which module was running. Nothing here keeps a module alive, and all of it outlives the module."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import nn

from whynan.models import plain_path, unwrapped

MISSES_PER_MODULE = 1 / 64
"""A layout is read again after so many modules were not in it, so that reading costs O(1) for each call."""


class Submodule(NamedTuple):
    """One of a model's modules."""

    module: weakref.ReferenceType[nn.Module]
    path: str
    kind: type


class Layout:
    """The modules of a model, as last seen. After `Net()(x).backward()` their paths are still wanted."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._members: dict[int, Submodule] = {}
        """By the `id` of the weak reference. Python gives out the same one for as long as it is held."""
        self._misses = 0
        self.members()

    def members(self) -> dict[int, Submodule]:
        """Read the model again if it is alive, and return its modules."""
        if (model := self._model()) is not None:
            named = (
                (weakref.ref(module), path, type(module)) for path, module in unwrapped(model).named_modules()
            )
            self._members = {
                id(module): Submodule(module, plain_path(path), kind) for module, path, kind in named
            }
            self._misses = 0
        return self._members

    def holds(self, module: nn.Module) -> bool:
        key = id(weakref.ref(module))
        if key in self._members:
            return True
        self._misses += 1
        return self._misses >= len(self._members) * MISSES_PER_MODULE and key in self.members()


class Scope(NamedTuple):
    """A running module, and those that called it."""

    module: weakref.ReferenceType[nn.Module]
    outer: Scope | None
    kind: type
    layout: Layout
    """That of the outermost module."""
    depth: int
    """How many module calls surround this one."""

    def path(self) -> str:
        """Return the path of the innermost running module that the outermost one owns."""
        members = self.layout.members()
        scope: Scope | None = self
        while scope is not None and id(scope.module) not in members:
            scope = scope.outer
        return "" if scope is None else members[id(scope.module)].path
