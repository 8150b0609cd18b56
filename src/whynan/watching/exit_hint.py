"""A hint at exit for a program that dies of an exception in a watched loop's body.

The loop's iterator is closed without being told of the exception. So this notes where the program was
then, and at exit looks for that very instruction in the traceback that ended it.
"""

from __future__ import annotations

import atexit
import inspect
import sys
from types import CodeType, FrameType, TracebackType

from whynan.reports.text import say
from whynan.symptoms.policy import may_be_explained


def prepare(frame: FrameType | None, step: int, clue: str | None) -> None:
    """Arrange for the hint. `frame` closes the iterator: the loop's own, or a wrapper's such as tqdm's."""
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    atexit.unregister(_print_hint)
    if frame is not None:
        atexit.register(_print_hint, frame.f_code, frame.f_lasti, step, clue)


def _print_hint(code: CodeType, offset: int, step: int, clue: str | None) -> None:
    error = getattr(sys, "last_value", None)
    if (
        isinstance(error, Exception)
        and may_be_explained(error)
        and _goes_through(error.__traceback__, code, offset)
    ):
        what = f"this {type(error).__name__} in step {step}"
        seen = (
            f"{what} followed a bad batch: {clue} watch"
            if clue
            else f"watch cannot explain {what}, because it"
        )
        say(
            f"{seen} cannot replay a loop body that raised. Put the step in a function under "
            "@whynan.guard(model, optimizer), or run the script under `whynan run`."
        )


def _goes_through(traceback: TracebackType | None, code: CodeType, offset: int) -> bool:
    while traceback is not None and (traceback.tb_frame.f_code, traceback.tb_lasti) != (code, offset):
        traceback = traceback.tb_next
    return traceback is not None
