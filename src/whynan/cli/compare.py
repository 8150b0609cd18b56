"""`whynan compare A.json B.json`: the step and the layer at which two runs part ways."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whynan.cli import UsageError
from whynan.cli.pages import add_html_option, html_path, write_page
from whynan.reports.comparison import comparison_lines
from whynan.reports.text import show
from whynan.results.history import History, compare
from whynan.results.report import Report, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.json", help="a file written by whynan run --json")
    parser.add_argument("b", type=Path, metavar="B.json", help="another, from a run to set beside it")
    add_html_option(parser, "A-vs-B.html", reports=2)


def execute(options: argparse.Namespace) -> int:
    a, b = load(options.a), load(options.b)
    comparison = compare(_history(a, options.a), _history(b, options.b))
    if not comparison.shared:
        raise UsageError(f"{options.a} and {options.b} recorded no magnitude at the same step")
    runs = [(str(options.a), a), (str(options.b), b)]
    if options.html is None:
        show(comparison_lines(comparison, runs), sys.stdout)
    else:
        from whynan.reports.html import comparison_page

        default = options.a.with_name(f"{options.a.stem}-vs-{options.b.stem}.html")
        write_page(
            html_path(options.html, default, [options.a, options.b]), comparison_page(comparison, runs)
        )
    return 0


def _history(report: Report, path: Path) -> History:
    if report.history is None or not report.history.series:
        raise UsageError(f"{path} has no history to compare: its run took no optimizer step")
    return report.history
