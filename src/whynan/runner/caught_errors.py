"""Noticing that the program has itself printed a `NonFiniteError`, so that `whynan run` need not repeat it.

That the error was turned into text proves nothing: programs search a message for "out of memory", or log it
to a file. So from the first error on, this looks at what is written to the process's stdout and stderr.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from whynan.errors import NonFiniteError, on_new_error
from whynan.results.finding import Finding

MAX_AWAITED = 16
"""How many of the latest errors are looked for. A program may catch and hide one at every step."""


@contextlib.contextmanager
def noticing_printed_errors(on_printed: Callable[[Sequence[Finding]], None]) -> Iterator[None]:
    """Call `on_printed` with the findings of each error whose whole message the block prints."""
    awaited: deque[tuple[list[str], Sequence[Finding]]] = deque(maxlen=MAX_AWAITED)
    undo = contextlib.ExitStack()
    is_shadowing = False

    def look_for(error: NonFiniteError) -> None:
        nonlocal is_shadowing
        awaited.append((str(error).splitlines(), error.findings))
        if not is_shadowing:
            is_shadowing = True
            for stream in sys.__stdout__, sys.__stderr__:
                if hasattr(stream, "__dict__"):
                    undo.enter_context(_overhearing(stream, on_text))

    def on_text(text: str) -> None:
        for entry in list(awaited):
            rows, findings = entry
            if all(row in text for row in rows):  # Row by row, since an exception group indents them.
                with contextlib.suppress(ValueError):  # Another thread may have been quicker.
                    awaited.remove(entry)
                on_printed(findings)

    # A forked child inherits its parent's callback, whose session is not the child's.
    inherited, on_new_error[:] = list(on_new_error), [look_for]
    try:
        with undo:
            yield
    finally:
        on_new_error[:] = inherited


@contextlib.contextmanager
def _overhearing(stream: Any, on_text: Callable[[str], None]) -> Iterator[None]:
    """Shadow `write` on the stream object itself, which logging's handlers hold on to."""
    original, was_shadowed = stream.write, "write" in vars(stream)

    def write(text: str) -> Any:
        written = original(text)
        if isinstance(text, str):
            on_text(text)
        return written

    stream.write = write
    try:
        yield
    finally:
        if vars(stream).get("write") is write:
            del stream.write
            if was_shadowed:
                stream.write = original
