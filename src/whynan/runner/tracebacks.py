"""Ending as python would after an exception, with none of whynan's frames in the traceback."""

from __future__ import annotations

import sys
from typing import NoReturn

from whynan.tracebacks import hide_in_chain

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
    hide_in_chain(error)
    sys.excepthook(type(error), error, error.__traceback__)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def die_of_interrupt() -> NoReturn:
    """End by SIGINT, as python does after Ctrl-C, so that a calling shell loop stops too."""
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt
