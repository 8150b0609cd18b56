"""Printing the program's exceptions as python would, with none of whynan's frames in their tracebacks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from whynan.errors import hide_own_frames, without_own_frames
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches

INTERRUPTED = 130


def exit_status(error: BaseException | None) -> int:
    """Print what python prints when `error` ends a program, and return the exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    _hide_in_chain(error)
    sys.excepthook(type(error), error, error.__traceback__)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


@contextlib.contextmanager
def plain_tracebacks() -> Iterator[None]:
    """Leave whynan's frames out of the tracebacks that the block prints, logs, or ends a thread with."""

    def wrap_constructor(construct: Function) -> Function:
        def wrapper(self: Any, /, exc_type: Any, exc_value: Any, exc_traceback: Any, **options: Any) -> None:
            construct(self, exc_type, exc_value, without_own_frames(exc_traceback), **options)

        return wrapper

    def wrap_thread_hook(hook: Function) -> Function:
        def wrapper(arguments: Any) -> None:
            _hide_in_chain(arguments.exc_value)  # The default hook prints the exception's own traceback.
            hook(arguments)

        return wrapper

    patches = Patches()
    patches.wrap(Patch.FORMAT_TRACEBACK, wrap_constructor)
    patches.wrap(Patch.THREAD_EXCEPTHOOK, wrap_thread_hook)
    try:
        yield
    finally:
        patches.undo()


def _hide_in_chain(link: BaseException | None) -> None:
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        hide_own_frames(link)
        link = link.__cause__ or link.__context__
