"""Leaving whynan's frames out of the tracebacks that a program prints, logs, or ends a thread with."""

from __future__ import annotations

from typing import Any

from whynan.errors import hide_own_frames, without_own_frames
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Shared


def hide_in_chain(link: BaseException | None) -> None:
    """Take whynan's frames out of an exception's traceback, and out of those of its causes."""
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        hide_own_frames(link)
        link = link.__cause__ or link.__context__


def _wrap_constructor(construct: Function) -> Function:
    def wrapper(self: Any, /, exc_type: Any, exc_value: Any, exc_traceback: Any, **options: Any) -> None:
        construct(self, exc_type, exc_value, without_own_frames(exc_traceback), **options)

    return wrapper


def _wrap_thread_hook(hook: Function) -> Function:
    def wrapper(arguments: Any) -> None:
        hide_in_chain(arguments.exc_value)  # The default hook prints the exception's own traceback.
        hook(arguments)

    return wrapper


PLAIN_TRACEBACKS = Shared.wrapping(
    {Patch.FORMAT_TRACEBACK: _wrap_constructor, Patch.THREAD_EXCEPTHOOK: _wrap_thread_hook}
)
