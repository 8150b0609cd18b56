"""Recognising an overflow as the end of a divergence, and saying from the history why it began."""

from __future__ import annotations

import dataclasses

from whynan.diagnosis.divergence.cases import Case, examine
from whynan.diagnosis.divergence.hints import hint
from whynan.diagnosis.divergence.reasons import advice, rate_divisor, reasons_for
from whynan.diagnosis.divergence.wording import at, climb, times
from whynan.recording.growth import BEYOND_ANY_TARGET, Growth, find_growth
from whynan.results.finding import Divergence, Finding, Fix, Related
from whynan.results.history import History, InnerLoop, Series


def reconsider(finding: Finding, history: History) -> Finding:
    """The finding as a divergence if it is an overflow that ended a long growth; otherwise as it was.

    So is a finding of unknown cause, after growth that nothing could survive. One with another
    cause keeps it, and gains a note of the growth.
    """
    if finding.cause == "divergence":
        return finding
    if finding.step == 0 and any(optimizer.by_hand for optimizer in history.optimizers):
        # The tracer counts optimizers' steps, and there were none.
        counted = reconsider(dataclasses.replace(finding, step=history.steps), history)
        return counted if counted.divergence else finding
    history = _until(history, finding.step)
    cases = [case for index in range(len(history.optimizers)) if (case := examine(history, index, finding))]
    if not cases:
        return _without_growth_over_steps(finding, history)
    case = min(cases, key=_most_to_blame)
    if finding.cause is None and max(growth.peak for growth in case.growths) >= BEYOND_ANY_TARGET:
        if finding.origin is None:
            note = f"No line is named, because {finding.headline}."
            finding = dataclasses.replace(finding, notes=(note, *finding.notes))
    elif finding.cause != "overflow":
        note = f"The run was already diverging: {climb(case.growths[0])}."
        return _with_missed_resets(finding.noted(note), history)
    return _over_steps(finding, case)


def _until(history: History, last: int | None) -> History:
    def cut(series: Series) -> Series:
        count = sum(last is None or step <= last for step in series.steps)
        return dataclasses.replace(series, steps=series.steps[:count], values=series.values[:count])

    return dataclasses.replace(history, series=tuple(map(cut, history.series)))


def _most_to_blame(case: Case) -> tuple[object, ...]:
    """Of networks that train against each other, one that diverges takes the other along."""
    return case.layer is None, not case.optimizer.never_reset, case.doubling()[0], case.onset


def _without_growth_over_steps(finding: Finding, history: History) -> Finding:
    if finding.cause == "overflow":
        for loop in history.inner_loops:
            growth = find_growth(loop.losses, least_rises=2)
            if growth and growth.peak >= BEYOND_ANY_TARGET and finding.step in (loop.step, loop.step + 1):
                return _within_a_step(finding, loop, growth)
        if note := hint(history, history.steps if finding.step is None else finding.step):
            finding = finding.noted(note)
    return _with_missed_resets(finding, history)


def _with_missed_resets(finding: Finding, history: History) -> Finding:
    """Stale gradients drive the weights to extremes, where much besides an overflow can go wrong."""
    for optimizer in history.optimizers:
        if optimizer.never_reset and optimizer.resets_missed > 1:
            return finding.noted(
                f"Gradients are carried over from step to step at backward{at(optimizer.backward)}: "
                "a zero_grad() may be missing."
            )
    return finding


def _over_steps(finding: Finding, case: Case) -> Finding:
    found, growth, optimizer = reasons_for(case), case.growths[0], case.optimizer
    headline, related = f"training diverged from step {case.onset} until it overflowed", []
    if optimizer.never_reset:
        often = "never reset" if optimizer.resets_missed == optimizer.resets_checked else "not always reset"
        headline = f"the gradients are {often}, and training diverged from step {case.onset}"
        if optimizer.backward:
            text = "this backward pass adds to the gradients of earlier steps"
            related.append(Related(**optimizer.backward.span(), role="never-reset", text=text))
    divergence = Divergence(
        onset=case.onset,
        layer=case.layer,
        rate=growth.rate,
        lr_divisor=rate_divisor(case),
        lr_is_suspect=not found.cures,
        evidence=tuple(found.evidence),
        ruled_out=tuple(found.ruled_out),
    )
    story = f"{climb(growth)}, on average {times(growth.rate)} per step"
    finding = _as_divergence(finding, headline, story, divergence, advice(case, found))
    return dataclasses.replace(finding, related=tuple(related))


def _within_a_step(finding: Finding, loop: InnerLoop, growth: Growth) -> Finding:
    subject = f"the loss that is differentiated{at(loop.place)}"
    story = f"{climb(growth, subject, 'pass')}, on average {times(growth.rate)} per pass"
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
        # These tell of the last op alone: no sample is to blame, and float64 would only overflow later.
        related=(),
        spread=(),
        samples=None,
        float64_avoids=None,
    )
