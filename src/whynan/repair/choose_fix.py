"""Choosing the edits that one finding offers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from whynan import faults
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.origin_graph import OriginGraph
from whynan.graph.sites import Site
from whynan.graph.subsample import Subsample, subsampled
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.rewrites import REWRITES
from whynan.repair.source import Change, edits_for
from whynan.repair.trial_text import describe_trial
from whynan.results.finding import Finding, Fix
from whynan.results.history import History
from whynan.torch_internals.clean_thread import run_in_clean_thread

MAX_EDITS = 4


@dataclass(frozen=True)
class ChosenFix:
    """A finding whose `fix` has the best edit and the alternatives, with what `combine_fixes` needs."""

    finding: Finding
    changes: Sequence[Change] = ()
    """The best edit, before it was turned into whole lines."""
    advice: str = ""
    """What the finding advised before it had an edit."""
    replaces_float16: bool = False
    is_tried: bool = False


def choose_fix(
    finding: Finding,
    evidence: Evidence | None,
    history: History | None = None,
    recent: Sequence[Call] = (),
    path: Sequence[Site] = (),
) -> ChosenFix:
    """Return the finding with the edits that suit it, if any. A bug in here becomes a note on the finding.

    `recent` are the latest calls of the run, which may have come after the origin. `path` has the ops that
    the bad value went through.
    """
    if finding.cause is None or finding.origin is None:
        return ChosenFix(finding)
    try:
        return run_in_clean_thread(lambda: _best_fix(finding, evidence, history, recent, path))
    except faults.ours(Exception) as error:
        note = f"No edit is offered, because looking for one failed: {faults.describe(error)}"
        return ChosenFix(finding.noted(note))


def _best_fix(
    finding: Finding,
    evidence: Evidence | None,
    history: History | None,
    recent: Sequence[Call],
    path: Sequence[Site],
) -> ChosenFix:
    small = subsampled(OriginGraph.of(evidence, recent), evidence.bad if evidence else None)
    if small is None:
        finding = finding.noted("The operands were too large to try an edit on.")
    graph, subsample = small or (OriginGraph(), None)
    offers = _offers(
        RewriteContext(finding, graph, history, path=path), subsample, _kept_one_element(finding, evidence)
    )
    ranked = sorted(offers, key=lambda offer: offer[0].needs_a_run)
    # `whynan fix` searches all the learning rates, so those are not limited.
    ranked[MAX_EDITS:] = [offer for offer in ranked[MAX_EDITS:] if offer[0].lr_divisor]
    if not ranked:
        return ChosenFix(finding)
    fixes, is_shown = [fix for _, fix in ranked], not ranked[0][0].needs_a_run
    best = fixes.pop(0) if is_shown else finding.fix or Fix("")
    advice = finding.fix.text if finding.fix else ""
    finding = dataclasses.replace(finding, fix=dataclasses.replace(best, alternatives=tuple(fixes)))
    first = ranked[0][0]
    changes = first.changes if is_shown else ()
    return ChosenFix(finding, changes, advice, first.replaces_float16, first.trial is not None)


def _offers(
    context: RewriteContext, subsample: Subsample | None, kept_one_element: bool
) -> Iterator[tuple[Candidate, Fix]]:
    seen = set()
    for rewrite in REWRITES:
        for candidate in rewrite(context):
            edits = edits_for(candidate.changes)
            if edits and edits not in seen:
                seen.add(edits)
                trial = describe_trial(candidate.trial, subsample, kept_one_element)
                fix = Fix(candidate.advice, edits, trial, candidate.caveat, lr_divisor=candidate.lr_divisor)
                yield candidate, fix


def _kept_one_element(finding: Finding, evidence: Evidence | None) -> bool:
    """Return whether the evidence of a pointwise op holds only one of the elements that it computed."""
    if evidence is None or not evidence.call.op.pointwise:
        return False
    shape = finding.elements.shape if finding.elements else evidence.bad.shape
    return math.prod(shape) > 1 and all(operand.dim() == 0 for operand in evidence.call.inputs())
