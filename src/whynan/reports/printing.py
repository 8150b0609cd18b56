"""Show findings to the user, in a notebook or on stderr."""

from __future__ import annotations

from whynan.reports import jupyter
from whynan.reports.terminal import lines
from whynan.reports.text import show
from whynan.results.finding import Finding


def print_finding(*findings: Finding) -> None:
    if not jupyter.display(list(findings)):
        show([[], *lines(*findings), []])
