"""Leaving the import of torch to the program, which may set OMP_NUM_THREADS or the like before it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

from whynan.torch_internals.patching import Function, Patches


@contextlib.contextmanager
def once_torch_is_imported(begin: Callable[[], None]) -> Iterator[None]:
    """Call `begin` on this thread, as soon as torch has been imported, if it is within the block."""
    if "torch" in sys.modules:
        begin()
        yield
        return
    waiter = _Waiter(begin)
    try:
        yield
    finally:
        waiter.leave()


class _Waiter:
    """An import finder that finds nothing of its own."""

    def __init__(self, begin: Callable[[], None]) -> None:
        self._begin = begin
        self._process = os.getpid()
        self._is_searching = False
        self._patches = Patches()
        self._patches.wrap(threading.Thread, "start", self._importing_first)
        sys.meta_path.insert(0, self)

    def leave(self) -> None:
        self._patches.undo()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching or os.getpid() != self._process:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and (loader := spec.loader) is not None:

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.leave()
                self._begin()

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def _importing_first(self, start: Function) -> Function:
        """A thread could be the one to import torch, and could not bring the others under the tracer."""

        def start_thread(thread: threading.Thread) -> None:
            if "torch" in sys.modules or os.getpid() != self._process:
                start(thread)
            else:
                importlib.import_module("torch")
                threading.Thread.start(thread)  # by now the tracer's

        return start_thread
