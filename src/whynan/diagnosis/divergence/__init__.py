"""Recognising an overflow as the end of a divergence, and saying from the history why it began."""

from __future__ import annotations

import dataclasses

from whynan.diagnosis.divergence.diverged_run import DivergedRun, find_diverged_run
from whynan.diagnosis.divergence.evidence import advice, gather_evidence, lr_divisor
from whynan.diagnosis.divergence.hints import overflow_hint, zero_grad_hint
from whynan.diagnosis.divergence.wording import at, times, went
from whynan.recording.divergence import Growth, describe_climb, find_growth
from whynan.results.finding import Divergence, Finding, Fix, Related
from whynan.results.history import History, InnerLoop, Series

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
        return _over_steps(finding, run)
    if run:
        finding = finding.noted(f"The run was already diverging: {went(run.growth)}.")
    elif finding.cause == "overflow":
        for loop in history.inner_loops:
            growth = find_growth(loop.losses)
            if growth and growth.peak >= HUGE and finding.step in (loop.step, loop.step + 1):
                return _within_a_step(finding, loop, growth)
        if note := overflow_hint(history, now):
            finding = finding.noted(note)
    return finding.noted(note) if (note := zero_grad_hint(history)) else finding


def _until(history: History, last: int) -> History:
    """Return the history without what came after step `last`."""

    def cut(series: Series) -> Series:
        count = sum(step <= last for step in series.steps)
        return dataclasses.replace(series, steps=series.steps[:count], values=series.values[:count])

    return dataclasses.replace(history, series=tuple(map(cut, history.series)))


def _over_steps(finding: Finding, run: DivergedRun) -> Finding:
    """Return the finding as a divergence over optimizer steps."""
    evidence, growth, optimizer = gather_evidence(run), run.growth, run.optimizer
    if finding.cause is None and finding.origin is None:
        note = f"No line is named, because {finding.headline}."
        finding = dataclasses.replace(finding, notes=(note, *finding.notes))
    headline, related = f"training diverged from step {growth.onset} until it overflowed", []
    if optimizer.never_reset:
        often = "never reset" if optimizer.resets_missed == optimizer.resets_checked else "not always reset"
        headline = f"the gradients are {often}, and training diverged from step {growth.onset}"
        if optimizer.backward:
            text = "this backward pass adds to the gradients of earlier steps"
            related.append(Related(**optimizer.backward.span(), role="never-reset", text=text))
    divergence = Divergence(
        onset=growth.onset,
        layer=growth.layer,
        rate=growth.rate,
        lr_divisor=lr_divisor(run),
        lr_is_suspect=not evidence.cures,
        evidence=tuple(evidence.observed),
        ruled_out=tuple(evidence.ruled_out),
    )
    story = f"{went(growth)}, on average {times(growth.rate)} per step"
    finding = _as_divergence(finding, headline, story, divergence, advice(run, evidence))
    return dataclasses.replace(finding, related=tuple(related))


def _within_a_step(finding: Finding, loop: InnerLoop, growth: Growth) -> Finding:
    """Return the finding as a divergence of a loop that runs within one optimizer step, or without any."""
    story = (
        f"the loss that is differentiated{at(loop.place)} went {describe_climb(growth, 'pass')}, "
        f"on average {times(growth.rate)} per pass"
    )
    headline = "a loop of gradient steps diverged until it overflowed"
    evidence = "No optimizer step came between these passes, so only their losses were recorded."
    cure = "Lower the step size of that loop, and check that its update subtracts the gradient."
    if loop.in_lbfgs:
        headline = "the iterations of one L-BFGS step diverged until they overflowed"
        evidence = f"These passes are the closure's calls in step {loop.step}."
        cure = 'Give LBFGS line_search_fn="strong_wolfe", or lower its learning rate.'
    divergence = Divergence(
        onset=loop.step, layer=None, rate=growth.rate, lr_is_suspect=loop.in_lbfgs, evidence=(evidence,)
    )
    return _as_divergence(finding, headline, story, divergence, cure)


def _as_divergence(finding: Finding, headline: str, story: str, divergence: Divergence, cure: str) -> Finding:
    where = "This line is only where the range ran out. " if finding.origin else ""
    return dataclasses.replace(
        finding,
        cause="divergence",
        headline=headline,
        explanation=f"{where}{story[0].upper()}{story[1:]}.",
        divergence=divergence,
        fix=Fix(cure),
        # These describe the last op alone: no sample is to blame, and float64 would only overflow later.
        related=(),
        spread=(),
        samples=None,
        float64_avoids=None,
    )
