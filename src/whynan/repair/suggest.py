"""Choosing the edits that a finding offers."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from whynan.repair.rewrites import REWRITES
from whynan.repair.scene import Repair, Scene
from whynan.repair.source import Change, edits_for
from whynan.repair.steps import Record
from whynan.repair.thinning import thinned
from whynan.results.finding import Finding, Fix
from whynan.results.history import History
from whynan.torch_internals.workbench import aside
from whynan.tracing.calls import Call
from whynan.tracing.evidence import Evidence

MOST_EDITS = 4


@dataclass(frozen=True)
class Suggestion:
    """A finding with the best edit in its fix and the others as alternatives."""

    finding: Finding
    changes: Sequence[Change] = ()
    """Those of the best edit."""


def suggest(
    finding: Finding, evidence: Evidence | None, history: History | None = None, recent: Sequence[Call] = ()
) -> Suggestion:
    """It never raises. `recent` are the latest calls of the run, which may have come after the origin."""
    if finding.cause is None or finding.origin is None:
        return Suggestion(finding)
    try:
        return aside(lambda: _suggest(finding, evidence, history, recent))
    except Exception as error:
        return Suggestion(finding.noted(f"No edit is offered, because looking for one failed: {error!r}"))


def _suggest(
    finding: Finding, evidence: Evidence | None, history: History | None, recent: Sequence[Call]
) -> Suggestion:
    record = thinned(Record.of(evidence, recent), evidence.bad if evidence else None)
    if record is None:
        finding = finding.noted("The operands were too large to try an edit on.")
    scene = Scene(finding, record or Record(), history)
    offers = sorted(_offers(scene), key=lambda offer: offer[0].needs_a_run)[:MOST_EDITS]
    if not offers:
        return Suggestion(finding)
    fixes, shown = [fix for _, fix in offers], not offers[0][0].needs_a_run
    best = fixes.pop(0) if shown else finding.fix or Fix("")
    finding = dataclasses.replace(finding, fix=dataclasses.replace(best, alternatives=tuple(fixes)))
    return Suggestion(finding, offers[0][0].changes if shown else ())


def _offers(scene: Scene) -> Iterator[tuple[Repair, Fix]]:
    seen = set()
    for rewrite in REWRITES:
        for repair in rewrite(scene):
            edits = edits_for(repair.changes)
            if edits and edits not in seen:
                seen.add(edits)
                trial = repair.trial.replace("Tried on ", f"Tried on {scene.record.part}", 1)
                yield repair, Fix(repair.advice, edits, trial, repair.caveat)


def joined(suggestions: Sequence[Suggestion]) -> list[Fix | None]:
    """The fixes for the origins of one symptom. It needs them all, so the first takes in the rest."""
    first, fixes = suggestions[0], [each.finding.fix for each in suggestions]
    fix, origin, changes = first.finding.fix, first.finding.origin, list(first.changes)
    if fix is None or origin is None or not changes:
        return fixes
    caveats, others = [fix.caveat], 0
    for index, other in enumerate(suggestions[1:], 1):
        more = _beyond(changes, other.changes) if other.changes else None
        if more is not None and other.finding.fix and edits_for([*changes, *more]):
            changes += more
            others += bool(more)
            caveats += [other.finding.fix.caveat] if more else []
            fixes[index] = Fix(f"The edit offered for line {origin.line} mends this too.")
    if others:
        also = "another origin" if others == 1 else f"{others} other origins"
        fixes[0] = dataclasses.replace(
            fix,
            text=f"{fix.text} The edit also mends {also} of the same symptom.",
            edits=edits_for(changes),
            caveat=" ".join(dict.fromkeys(caveats)),
        )
    return fixes


def _beyond(made: Sequence[Change], wanted: Sequence[Change]) -> list[Change] | None:
    """Those of `wanted` that are not made already, or None if one clashes with what is."""
    files = {change.file.path: change.file for change in made}
    wanted = [dataclasses.replace(each, file=files.get(each.file.path, each.file)) for each in wanted]
    more = [change for change in wanted if change not in made]
    for one, other in itertools.product(made, more):
        overlap = one.start < other.end and other.start < one.end
        if one.file is other.file and (overlap or _new_variables(one) & _new_variables(other)):
            return None
    return more


def _new_variables(change: Change) -> set[str]:
    return set(re.findall(r"^(\w+) = ", change.text)) - change.file.names
