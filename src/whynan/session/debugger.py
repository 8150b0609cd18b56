"""Opening pdb in the user's own frame."""

from __future__ import annotations

import pdb
import sys
from collections.abc import Iterable
from types import TracebackType

from whynan.frames import USER, UserCode


def in_users_frame(packages: Iterable[str]) -> bool:
    """Debug the innermost user frame that is running. Return False if the user quit."""
    frame = UserCode(packages).innermost(sys._getframe())
    if frame is None:
        return True
    debugger = pdb.Pdb(stdout=sys.stderr if not sys.stdout.isatty() else None)
    debugger.reset()
    debugger.interaction(frame, None)
    return not debugger.quitting


def post_mortem(traceback: TracebackType | None, packages: Iterable[str]) -> None:
    """Debug the innermost user frame of an exception."""
    user_code, innermost = UserCode(packages), None
    while traceback is not None:
        if user_code.kind(traceback.tb_frame) == USER:
            innermost = TracebackType(None, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)
        traceback = traceback.tb_next
    if innermost is not None:
        pdb.post_mortem(innermost)
