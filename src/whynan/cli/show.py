"""`whynan show REPORT.json`: a saved report, in the terminal or as HTML."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whynan.cli.pages import add_html_option, html_path, write_page
from whynan.reports import terminal
from whynan.reports.text import Line, show
from whynan.results.report import Report, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", type=Path, metavar="REPORT.json", help="a file written by whynan run --json"
    )
    add_html_option(parser, "REPORT.html")


def execute(options: argparse.Namespace) -> int:
    report = load(options.report)
    if options.html is None:
        show(_lines(report), sys.stdout)
    else:
        from whynan.reports.html import report_page

        path = html_path(options.html, options.report.with_suffix(".html"), [options.report])
        write_page(path, report_page(report))
    return 0


def _lines(report: Report) -> list[Line]:
    remarks = [] if report.findings else ["found no NaN or Inf that matters"]
    if report.history:
        remarks += [alert.text for alert in report.history.alerts]
    lines = [line for finding in report.findings for line in (*terminal.lines(finding), [])]
    lines += [[("whynan: ", "bold"), (remark, "")] for remark in (*remarks, *report.notes)]
    return lines if lines[-1] else lines[:-1]
