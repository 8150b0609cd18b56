"""The `--html [FILE]` option of the commands that read saved reports."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from whynan.cli import UsageError
from whynan.reports.text import say
from whynan.results import files


def add_html_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help=f"write one self-contained page (default: {default})",
    )


def html_path(given: str, default: Path, reports: Sequence[Path]) -> Path:
    """Where the page goes, which is never over a report that it was made from."""
    path = Path(given) if given else default
    if reason := files.why_unwritable(path):
        raise UsageError(f"cannot write {path}: {reason}")
    if path.exists() and any(path.samefile(report) for report in reports):
        raise UsageError(f"cannot write {path}: it is the report being read")
    return path


def write_page(path: Path, page: str) -> None:
    try:
        files.write_atomically(path, page.encode())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {files.reason_for(error)}") from None
    say(f"wrote {path}")
