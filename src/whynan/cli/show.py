"""`whynan show REPORT.json`: a saved report, in the terminal or as HTML."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whynan.cli.pages import add_html_option, html_path, write_page
from whynan.reports.text import show
from whynan.reports.whole import report_lines
from whynan.results.report import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", type=Path, metavar="REPORT.json", help="a file written by whynan run --json"
    )
    add_html_option(parser, "REPORT.html", reports=1)


def execute(options: argparse.Namespace) -> int:
    report = load(options.report)
    if options.html is None:
        show(report_lines(report), sys.stdout)
    else:
        from whynan.reports.html import report_page

        path = html_path(options.html, options.report.with_suffix(".html"), [options.report])
        write_page(path, report_page(report))
    return 0
