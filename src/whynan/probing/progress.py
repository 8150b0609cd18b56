"""A line on the terminal that shows how far a probe is, and goes away when it ends."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from whynan.reports.text import inert, keeping_random_state

REFRESH_SECONDS = 0.1


@contextlib.contextmanager
def showing_progress(name: str, seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each call of the probed function."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    with keeping_random_state():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text
    began, shown, calls = time.monotonic(), -math.inf, 0

    def count() -> None:
        nonlocal shown, calls
        calls += 1
        if (now := time.monotonic()) > shown + REFRESH_SECONDS:
            shown, taken = now, f"{now - began:.1f} of at most {seconds:g} seconds"
            live.update(Text(f"whynan: probing {inert(name)}, call {calls:,}, {taken}"), refresh=True)

    console = Console(file=sys.stderr, force_jupyter=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield count
