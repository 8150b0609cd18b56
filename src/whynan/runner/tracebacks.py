"""Ending as python would after an exception, with none of whynan's frames in the traceback."""

from __future__ import annotations

import sys
from types import TracebackType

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
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = _without_whynan(link.__traceback__)
        link = link.__cause__ or link.__context__
    sys.excepthook(type(error), error, error.__traceback__)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _without_whynan(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    after_ours = False
    while traceback is not None:
        module = str(traceback.tb_frame.f_globals.get("__name__"))
        is_ours = module.partition(".")[0] == "whynan"
        # The handler calls each op through torch._ops, which a plain run does not.
        if not is_ours and not (after_ours and module.startswith(("torch._ops", "importlib."))):
            kept.append(traceback)
            after_ours = False
        after_ours |= is_ours
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
