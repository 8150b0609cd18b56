"""Where two runs part ways, in words and as a table."""

from __future__ import annotations

import math
import textwrap

from rich.cells import cell_len

from whynan.reports.figures import figure
from whynan.reports.terminal import WIDTH
from whynan.reports.text import Line, inert
from whynan.results.history import APART, Comparison, Gap, History
from whynan.results.report import Report

MAX_ROWS = 8


def verdict(comparison: Comparison) -> list[str]:
    """A headline, then sentences that support it."""
    first, partings = comparison.first_difference, comparison.partings
    if first is None:
        return ["the runs agree at every step that both recorded"]
    if not partings:
        return [
            f"the runs differ from step {first.step}, but do not part ways",
            f"It begins in {_name(first)}: {_values(first)}.",
            f"No magnitude stays more than {APART:g} times apart.",
        ]
    lead = leading(partings)
    headline = f"the runs part ways at step {lead.step}"
    if first.step < lead.step:
        before = f"Until then they differed only slightly or briefly, from step {first.step} on"
        return [f"{headline}, in {_name(lead)}", f"{before} ({_name(first)}: {_values(first)})."]
    if first.a.quantity == "lr":  # it sets off the rest
        effects = tuple(gap for gap in partings if gap.a.quantity != "lr")
        follows = f" Then {_name(leading(effects))} follows." if effects else ""
        return [f"{headline}, in {_name(first)}", f"It is {_values(first)}.{follows}"]
    return [f"{headline}, in {_name(lead)}", f"It is {_values(lead)}."]


def leading(partings: tuple[Gap, ...]) -> Gap:
    """The earliest. Of those that part in one step, a layer says more than the model as a whole."""
    first = partings[0]
    return next((gap for gap in partings if gap.step == first.step and gap.a.layer is not None), first)


def lines(comparison: Comparison, runs: list[tuple[str, Report]]) -> list[Line]:
    headline, *sentences = verdict(comparison)
    result: list[Line] = [[("whynan: ", "bold"), (headline, "bold")]]
    result += [[(row, "")] for row in textwrap.wrap(" ".join(sentences), WIDTH)]
    result.append([])
    for letter, (name, report) in zip("AB", runs, strict=True):
        result.append([(f"  {letter}  ", "bold"), (name, "cyan"), (f"  {fate(report)}", "")])
    if comparison.partings:
        result += [[], *_table(comparison.partings)]
    return result


def _name(gap: Gap) -> str:
    return gap.a.name + (f" (optimizer {gap.a.optimizer + 1})" if gap.a.optimizer else "")


def _values(gap: Gap) -> str:
    a, b = figure(gap.a_value), figure(gap.b_value)
    if a == b:
        a, b = f"{gap.a_value:.6g}", f"{gap.b_value:.6g}"
    return f"{a} in A, {b} in B"


def fate(report: Report) -> str:
    history = report.history or History()
    words = [f"{history.steps:,} step{'s' * (history.steps != 1)}"]
    if (loss := history.whole("loss")) and loss.values:
        words.append(f"last loss {figure(loss.values[-1])}")
    if report.findings:
        finding = report.findings[0]
        moment = "" if finding.step is None else f" at step {finding.step}"
        words.append(f"failed{moment} [{finding.cause or 'cause unknown'}]")
    return ", ".join(words)


def table_cells(partings: tuple[Gap, ...]) -> list[tuple[str, str, str, str, str]]:
    rows = [("From step", f"Stays over {APART:g} times apart", "A", "B", "B / A")]
    for gap in partings:
        ratio = gap.b_value / gap.a_value if gap.a_value else math.inf
        cells = _name(gap).removeprefix("the "), figure(gap.a_value), figure(gap.b_value), figure(ratio)
        rows.append((str(gap.step), inert(cells[0]), *cells[1:]))
    return rows


def _table(partings: tuple[Gap, ...]) -> list[Line]:
    rows = table_cells(partings[:MAX_ROWS])
    widths = [max(cell_len(cell) for cell in column) for column in zip(*rows, strict=True)]
    table: list[Line] = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [row[i] + gaps[i] if i == 1 else gaps[i] + row[i] for i in range(len(row))]
        table.append([("  " + "   ".join(padded), "" if table else "bold")])
    if len(partings) > MAX_ROWS:
        table.append([(f"  and {len(partings) - MAX_ROWS} more", "dim")])
    return table
