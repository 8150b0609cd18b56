"""Keeping whynan's own bugs out of the user's run, and the program's own exceptions in it.

Each handler that exists to survive a bug of ours passes the error to `describe`. In strict mode, which
the tests turn on, that raises. So no test has to recognise a bug by the wording of a note.

Python runs a signal handler in whichever frame is executing, so the program's exception for a timeout
or a preemption can arise in any of ours. A broad `except` therefore names its types through `ours`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

STRICT = "WHYNAN_STRICT"
"""The environment variable that turns strict mode on, in child processes too."""
_E = TypeVar("_E", bound=Exception)


class InternalFault(BaseException):
    """A bug in whynan, in strict mode. It is no `Exception`, so that no handler on its way absorbs it."""


def describe(error: Exception) -> str:
    """Return one clause about a bug that whynan has caught, for a note. In strict mode, raise instead."""
    if os.environ.get(STRICT):
        raise InternalFault(repr(error)) from error
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:200]}, in {last.name}, line {last.lineno}"


def ours(*kinds: type[_E]) -> tuple[type[_E], ...]:
    """Return `kinds` for an `except` clause, or none of them if a signal handler raised the exception."""
    return () if is_from_signal(sys.exception()) else kinds


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Do as `contextlib.suppress` does, but let the exception of a signal handler pass."""
    try:
        yield
    except ours(*kinds):
        return


def is_from_signal(error: BaseException | None) -> bool:
    """Return whether an exception came out of a signal handler.

    The handler may be gone by now, so it is known by its arguments: a number, then its caller's frame.
    """
    frames = [frame for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__)]
    return any(
        frame is called.f_back and type(number) in (int, signal.Signals)
        for called in frames[1:]
        if called.f_back is not None and not str(called.f_globals.get("__name__")).startswith("whynan.")
        for number, frame in itertools.pairwise(_positional_arguments(called))
    )


def _positional_arguments(frame: FrameType) -> list[object]:
    code, variables = frame.f_code, frame.f_locals
    named = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if not code.co_flags & inspect.CO_VARARGS:
        return named
    rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return [*named, *rest] if type(rest) is tuple else named
