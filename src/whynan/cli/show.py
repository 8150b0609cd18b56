"""`whynan show REPORT.json`: a saved report, in the terminal or as HTML."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from whynan.cli.pages import add_html_option, html_path, write_page
from whynan.reports import terminal
from whynan.reports.text import Line, show
from whynan.results.report import Report, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", type=Path, metavar="REPORT.json", help="a file written by whynan run --json"
    )
    add_html_option(parser, "REPORT.html", reports=1)


def execute(options: argparse.Namespace) -> int:
    report = load(options.report)
    if options.html is None:
        show(_report_lines(report), sys.stdout)
    else:
        from whynan.reports.html import report_page

        path = html_path(options.html, options.report.with_suffix(".html"), [options.report])
        write_page(path, report_page(report))
    return 0


def _report_lines(report: Report) -> list[Line]:
    remarks = []
    if not report.complete:
        remarks.append(f"this report is incomplete. {terminal.describe_incomplete(report.findings)}")
    elif not report.findings:
        remarks.append("found no NaN or Inf that matters")
    warnings = [alert.text for alert in report.history.alerts] if report.history else []
    # Warnings go first. Printed after the failure that they predicted, they would seem to predict another.
    blocks = [
        _message_lines([*remarks, *warnings]),
        *map(terminal.lines, report.findings),
        _message_lines(report.notes),
    ]
    lines: list[Line] = []
    for block in blocks:
        if lines and block:
            lines.append([])
        lines += block
    return lines


def _message_lines(remarks: Sequence[str]) -> list[Line]:
    return [[("whynan: ", "bold"), (remark, "")] for remark in remarks]
