"""Acting on a library once the program imports it, so that whynan itself imports none.

That holds for torch too: a program may set OMP_NUM_THREADS or the like before it imports torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from whynan.sources import remember_unless_installed
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches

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


@contextlib.contextmanager
def after_torch_is_imported(begin: Callable[[], None]) -> Iterator[None]:
    """Call `begin` on this thread as soon as this process has imported torch, if it does within the block."""
    process = os.getpid()

    def on_import(_: ModuleType) -> None:
        if os.getpid() == process:
            patches.undo()
            begin()

    def importing_first(start: Function) -> Function:
        # If a new thread were the one to import torch, it could not bring this one under the tracer.
        def start_thread(thread: threading.Thread) -> None:
            if "torch" in sys.modules or os.getpid() != process:
                start(thread)
            else:
                importlib.import_module("torch")
                threading.Thread.start(thread)  # By now this is the tracer's wrapper.

        return start_thread

    patches = Patches()
    patches.wrap(Patch.THREAD_START, importing_first)
    try:
        with after_imports({"torch": on_import}):
            yield
    finally:
        patches.undo()


@contextlib.contextmanager
def remembering_sources() -> Iterator[None]:
    """Keep the text of each of the user's modules as it is imported, in case the file is edited later."""

    # The loader calls this just before it reads a module. A wrapper around the reading itself would be in
    # the traceback of a SyntaxError, and would keep python from trimming importlib's frames out of that.
    def wrap(path_stats: Function) -> Function:
        def wrapper(loader: Any, path: str) -> Any:
            remember_unless_installed(os.fspath(path))
            return path_stats(loader, path)

        return wrapper

    patches = Patches()
    patches.wrap(Patch.PATH_STATS, wrap)
    try:
        yield
    finally:
        patches.undo()


def _once_complete(module: ModuleType, action: Callable[[Any], None]) -> None:
    """Call `action` when a module in `sys.modules` has finished importing.

    whynan starts when torch is imported, which may be on the first line of this very module.
    """
    spec: Any = module.__spec__
    if not getattr(spec, "_initializing", False):
        action(module)
        return

    class Announcing(ModuleSpec):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:  # This is how importlib marks the end of an import.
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
    """Wraps a module's loader to call an action afterwards.

    The real one is put back before the module runs.
    """

    def __init__(self, spec: ModuleSpec, action: Callable[[Any], None]) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)
