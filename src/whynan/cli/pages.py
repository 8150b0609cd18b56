"""The `--html [FILE]` option of the commands that read saved reports."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from whynan.cli import UsageError
from whynan.reports.text import say
from whynan.results import files


def add_html_option(parser: argparse.ArgumentParser, default: str, reports: int) -> None:
    """Add `--html [FILE]` to a command that takes `reports` positional arguments."""
    parser.set_defaults(preprocess=lambda words: _disambiguate_html(words, reports))
    parser.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help=f"write one self-contained page (default: {default})",
    )


def _disambiguate_html(words: Sequence[str], reports: int) -> list[str]:
    """Return `words` with `--html` changed to `--html=` if no file follows it.

    Otherwise argparse would take the report in `show --html run.json` for the option's value.
    """
    names = [word for word in words if not word.startswith("-")]
    takes_none = len(names) == reports and not any(name.endswith(".html") for name in names)
    return ["--html=" if takes_none and word == "--html" else word for word in words]


def html_path(given: str, default: Path, reports: Sequence[Path]) -> Path:
    """Return the path to write the page to. Refuse one that is unwritable, or is one of `reports`."""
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
