"""Retelling the finding of an overflow as the divergence that it ended."""

from __future__ import annotations

import dataclasses

from whynan.diagnosis.divergence.diverged_run import DivergedRun
from whynan.diagnosis.divergence.evidence import advice, gather_evidence, lr_divisor
from whynan.diagnosis.divergence.wording import at, times, went
from whynan.recording.divergence import Growth, describe_climb
from whynan.results.finding import Divergence, Finding, Fix, Related
from whynan.results.history import InnerLoop


def over_steps(finding: Finding, run: DivergedRun) -> Finding:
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
        eps_is_suspect=evidence.eps_is_suspect,
        evidence=tuple(evidence.observed),
        ruled_out=tuple(evidence.ruled_out),
    )
    story = f"{went(growth)}, on average {times(growth.rate)} per step"
    finding = _as_divergence(finding, headline, story, divergence, advice(run, evidence))
    return dataclasses.replace(finding, related=tuple(related))


def within_a_step(finding: Finding, loop: InnerLoop, growth: Growth) -> Finding:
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
        root=None,
        callers=(),
        float64_avoids=None,
    )
