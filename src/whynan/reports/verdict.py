"""The headline of a report that has no finding. It gives an all-clear only where all was watched."""

from __future__ import annotations

from whynan.results.report import Report


def is_all_clear(report: Report) -> bool:
    return report.complete and not (report.findings or report.unchecked or report.spikes)


def verdict(report: Report) -> str:
    """Return what follows "whynan" in the headline of a complete report with no finding."""
    count = len(report.spikes)
    spikes = "1 spike" if count == 1 else f"{count:,} spikes"
    if report.unchecked:
        return (
            f"did not watch all of this run, and found {spikes if count else 'nothing'} in what it did watch"
        )
    return f"found {spikes}, but no NaN or Inf that matters" if count else "found no NaN or Inf that matters"
