"""Acting on a library once the program imports it, so that whynan itself imports none."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Actions = Mapping[str, Callable[[Any], None]]


@contextlib.contextmanager
def after_imports(actions: Actions) -> Iterator[None]:
    """Call each action with its module: now if that is imported already, otherwise as soon as it is."""
    for name in actions.keys() & sys.modules.keys():
        _once_complete(sys.modules[name], actions[name])
    finder = _Finder(actions)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)


def _once_complete(module: ModuleType, action: Callable[[Any], None]) -> None:
    """whynan starts when torch is imported, which may be on the first line of this very module."""
    spec: Any = module.__spec__
    if not getattr(spec, "_initializing", False):
        action(module)
        return

    class Announcing(ModuleSpec):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:  # how importlib marks the end of an import
                self.__class__ = ModuleSpec  # type: ignore[assignment]
                if self.name in sys.modules:
                    action(module)

    spec.__class__ = Announcing


class _Finder:
    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """The real loader, which gets its place back before the module runs."""

    def __init__(self, spec: ModuleSpec, action: Callable[[Any], None]) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)
