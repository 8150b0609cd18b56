"""Findings as text and as HTML. Nothing here imports torch.

Importing this package gives `Finding` its `str` and its display in notebooks.
"""

from whynan.reports.html import finding_fragment
from whynan.reports.terminal import render
from whynan.results.finding import renderers

renderers.update({"text/plain": render, "text/html": finding_fragment})
