"""`whynan explain CAUSE`: the page of one cause, or the list of them all."""

from __future__ import annotations

import argparse
import difflib
import os
import sys

from whynan.cli import UsageError
from whynan.reports.causes import CAUSES, WIDTH, page
from whynan.reports.text import Line, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cause", nargs="?", metavar="CAUSE", help="as a report names it; leave it out to list the causes"
    )


def execute(options: argparse.Namespace) -> int:
    if options.cause is None:
        width = max(map(len, CAUSES)) + 2
        rows: list[Line] = [[(cause.ljust(width), "bold"), (page(cause).summary, "")] for cause in CAUSES]
        show(rows, sys.stdout)
        return 0
    # A report prints its cause in brackets, and people paste them too.
    name = options.cause.strip("[]").lower().replace("_", "-")
    if name not in CAUSES:
        close = [cause for cause in CAUSES if name in cause] or difflib.get_close_matches(name, CAUSES)
        hint = f"did you mean {close[0]}?" if close else f"the causes are {', '.join(CAUSES)}"
        raise UsageError(f"there is no cause {options.cause!r}: {hint}")
    _print_markdown(page(name).markdown())
    return 0


def _print_markdown(text: str) -> None:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        from rich.console import Console
        from rich.markdown import Markdown

        console = Console()
        console.print(Markdown(text, code_theme="ansi_dark"), width=min(console.width, WIDTH + 4))
    else:
        show([[(row, "")] for row in text.splitlines()], sys.stdout)
