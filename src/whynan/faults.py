"""Keeping whynan's own bugs out of the user's run.

Each `except Exception` that exists to survive a bug of ours passes the error to `describe`. In strict
mode, which the tests turn on, that raises. So no test has to recognise a bug by the wording of a note.
"""

from __future__ import annotations

import os
import traceback

STRICT = "WHYNAN_STRICT"
"""The environment variable that turns strict mode on, in child processes too."""


class InternalFault(BaseException):
    """A bug in whynan, in strict mode. It is no `Exception`, so that no handler on its way absorbs it."""


def describe(error: Exception) -> str:
    """Return one clause about a bug that whynan has caught, for a note. In strict mode, raise instead."""
    if os.environ.get(STRICT):
        raise InternalFault(repr(error)) from error
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:200]}, in {last.name}, line {last.lineno}"
