"""Recognising an overflow as the end of a divergence, and saying from the history why it began."""

from __future__ import annotations

import dataclasses

from whynan.diagnosis.divergence.diverged_run import find_diverged_run
from whynan.diagnosis.divergence.hints import overflow_hint, zero_grad_hint
from whynan.diagnosis.divergence.python_overflow import explain_overflow_error
from whynan.diagnosis.divergence.retelling import over_steps, within_a_step
from whynan.diagnosis.divergence.wording import went
from whynan.recording.divergence import find_growth
from whynan.results.finding import Finding
from whynan.results.history import History, Series

__all__ = ["explain_overflow_error", "reconsider"]

HUGE = 1e15
"""The peak that growth must reach where other evidence is missing: no overflow was seen, or no weights."""


def reconsider(finding: Finding, history: History) -> Finding:
    """Return the finding as a divergence if it is an overflow that ended one.

    A finding of unknown cause becomes one too, if the growth reached `HUGE`. Any other finding keeps
    its cause, and may gain notes on what the history shows.
    """
    if finding.cause == "divergence":
        return finding
    if finding.step == 0 and any(optimizer.by_hand for optimizer in history.optimizers):
        # The finding counts calls of `optimizer.step`, and this program updates its weights without one.
        counted = reconsider(dataclasses.replace(finding, step=history.steps), history)
        return counted if counted.divergence else finding
    now = history.steps if finding.step is None else finding.step
    history = _until(history, now)
    run = find_diverged_run(history, now)
    if run and (finding.cause == "overflow" or (finding.cause is None and run.growth.peak >= HUGE)):
        return over_steps(finding, run)
    if run:
        finding = finding.noted(f"The run was already diverging: {went(run.growth)}.")
    elif finding.cause == "overflow":
        for loop in history.inner_loops:
            growth = find_growth(loop.losses)
            if growth and growth.peak >= HUGE and finding.step in (loop.step, loop.step + 1):
                return within_a_step(finding, loop, growth)
        if note := overflow_hint(history, now):
            finding = finding.noted(note)
    return finding.noted(note) if (note := zero_grad_hint(history)) else finding


def _until(history: History, last: int) -> History:
    """Return the history without what came after step `last`."""

    def cut(series: Series) -> Series:
        count = sum(step <= last for step in series.steps)
        return dataclasses.replace(series, steps=series.steps[:count], values=series.values[:count])

    return dataclasses.replace(history, series=tuple(map(cut, history.series)))
