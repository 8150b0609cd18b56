"""Findings under IPython, which is used only if it is already running."""

from __future__ import annotations

import traceback
import uuid
from collections.abc import Sequence

from whynan import faults
from whynan.reports.html import findings_fragment
from whynan.reports.paths import cell_name, ipython_shell
from whynan.results.finding import Finding
from whynan.results.history import History

_displays: dict[object, str] = {}
"""The display id of each finding, by cell, so that showing it again updates that display."""


def bundle(findings: Sequence[Finding], history: History | None = None) -> dict[str, str]:
    """Return `findings` as a MIME bundle, with text and HTML."""
    return {"text/plain": "\n\n".join(map(str, findings)), "text/html": findings_fragment(findings, history)}


def display(findings: Sequence[Finding], history: History | None = None) -> bool:
    """Show `findings` under the running cell of a notebook, and return whether that was possible."""
    shell = ipython_shell()
    if getattr(shell, "kernel", None) is None:
        return False
    key = (shell.execution_count, findings[0].key)
    again = key in _displays
    identity = {"display_id": _displays.setdefault(key, uuid.uuid4().hex)}
    try:
        shell.display_pub.publish(bundle(findings, history), transient=identity, update=again)
    except faults.ours(Exception):  # the caller falls back on text
        return False
    return True


def present(error: BaseException, findings: Sequence[Finding], history: History | None) -> list[str]:
    """Display the findings of `error`, and return as its traceback the cells' frames and its cause."""
    message = findings[0].headline if display(findings, history) else error
    cause = error.__cause__
    frames = traceback.extract_tb((cause or error).__traceback__)
    rows = [
        f"Cell {name}, line {frame.lineno}: {frame.line}"
        for frame in frames
        if (name := cell_name(frame.filename)) and ".run_cell_magic(" not in (frame.line or "")
    ]
    if cause is not None:
        rows += [row.rstrip() for row in traceback.format_exception_only(cause)]
    return [*rows, f"{type(error).__name__}: {message}"]
