"""Choosing the edits that a finding offers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.rewrites import REWRITES
from whynan.repair.source import Change, edits_for
from whynan.repair.steps import Record
from whynan.repair.thinning import thinned
from whynan.results.finding import Finding, Fix
from whynan.results.history import History
from whynan.torch_internals.clean_thread import run_in_clean_thread

MAX_EDITS = 4


@dataclass(frozen=True)
class ChosenFix:
    """A finding with the best edit in its fix and the others as alternatives."""

    finding: Finding
    changes: Sequence[Change] = ()
    """Those of the best edit."""
    advice: str = ""
    """What the finding advised before it had an edit."""


def choose_fix(
    finding: Finding, evidence: Evidence | None, history: History | None = None, recent: Sequence[Call] = ()
) -> ChosenFix:
    """It never raises. `recent` are the latest calls of the run, which may have come after the origin."""
    if finding.cause is None or finding.origin is None:
        return ChosenFix(finding)
    try:
        return run_in_clean_thread(lambda: _choose(finding, evidence, history, recent))
    except Exception as error:
        return ChosenFix(finding.noted(f"No edit is offered, because looking for one failed: {error!r}"))


def _choose(
    finding: Finding, evidence: Evidence | None, history: History | None, recent: Sequence[Call]
) -> ChosenFix:
    record = thinned(Record.of(evidence, recent), evidence.bad if evidence else None)
    if record is None:
        finding = finding.noted("The operands were too large to try an edit on.")
    context = RewriteContext(finding, record or Record(), history)
    offers = sorted(_offers(context), key=lambda offer: offer[0].needs_a_run)
    offers[MAX_EDITS:] = [offer for offer in offers[MAX_EDITS:] if offer[0].lr_divisor]
    if not offers:
        return ChosenFix(finding)
    fixes, shown = [fix for _, fix in offers], not offers[0][0].needs_a_run
    best = fixes.pop(0) if shown else finding.fix or Fix("")
    advice = finding.fix.text if finding.fix else ""
    finding = dataclasses.replace(finding, fix=dataclasses.replace(best, alternatives=tuple(fixes)))
    return ChosenFix(finding, offers[0][0].changes if shown else (), advice)


def _offers(context: RewriteContext) -> Iterator[tuple[Candidate, Fix]]:
    seen = set()
    for rewrite in REWRITES:
        for candidate in rewrite(context):
            edits = edits_for(candidate.changes)
            if edits and edits not in seen:
                seen.add(edits)
                trial = candidate.trial.replace("Tried on ", f"Tried on {context.record.part}", 1)
                yield (
                    candidate,
                    Fix(candidate.advice, edits, trial, candidate.caveat, lr_divisor=candidate.lr_divisor),
                )
