"""One edit for a whole symptom: for each of its origins, and for whatever would fail next in the step."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.repair.choose_fix import ChosenFix
from whynan.repair.context import RewriteContext
from whynan.repair.rehearsal import Rehearsal
from whynan.repair.sequels import Outlook, look_ahead
from whynan.repair.source import Change, edits_for
from whynan.repair.steps import Record
from whynan.repair.trial import UNFIT, count
from whynan.results.finding import Finding, Fix
from whynan.torch_internals.clean_thread import run_in_clean_thread

CARRIED_THROUGH = "Rerun from a safe operand ({}): finite loss and gradients."
FALLS_SHORT = (
    "No edit is shown: with this op made safe, the step still gives a NaN or Inf elsewhere. "
    "`whynan fix` tries the edit and goes on to that fault."
)


def combine_fixes(
    chosen: Sequence[ChosenFix], roots: Sequence[object], recent: Sequence[Call], evidence: Evidence | None
) -> list[Fix | None]:
    """Return the fixes of one symptom's findings, merged into the first and checked on the whole step."""

    def rehearse() -> Rehearsal | None:
        if evidence is None or len(roots) != 1 or type(roots[0]) is not Tensor:
            return None
        return Rehearsal.of(roots[0], recent, evidence)

    return run_in_clean_thread(lambda: _combine(chosen, rehearse))


def _combine(chosen: Sequence[ChosenFix], rehearse: Callable[[], Rehearsal | None]) -> list[Fix | None]:
    """The fixes for the origins of one symptom. It needs them all, so the first takes in the rest."""
    first, fixes = chosen[0], [each.finding.fix for each in chosen]
    fix, origin, changes = first.finding.fix, first.finding.origin, list(first.changes)
    if fix is None or origin is None or not changes:
        return fixes
    caveats, mended, others = [fix.caveat], [first.finding], 0
    for index, other in enumerate(chosen[1:], 1):
        more = _beyond(changes, other.changes) if other.changes else None
        if more is not None and other.finding.fix and edits_for([*changes, *more]):
            changes += more
            others += bool(more)
            caveats += [other.finding.fix.caveat] if more else []
            mended.append(other.finding)
            fixes[index] = Fix(f"The edit offered for line {origin.line} mends this too.")
    if others:
        also = "another origin" if others == 1 else f"{others} other origins"
        fix = dataclasses.replace(fix, text=f"{fix.text} The edit also mends {also} of the same symptom.")
    outlook = _outlook(mended, changes, rehearse)
    if outlook and outlook.is_finite:
        changes += outlook.changes()
        carried = CARRIED_THROUGH.format(count(outlook.calls, "op"))
        caveats += [form.caveat for _, form in outlook.sequels]
        fix = dataclasses.replace(fix, text=fix.text + _sequels(outlook), trial=f"{fix.trial} {carried}")
    fix = dataclasses.replace(fix, edits=edits_for(changes), caveat=" ".join(dict.fromkeys(caveats)).strip())
    if outlook and not outlook.is_finite:
        alternatives = (dataclasses.replace(fix, alternatives=()), *fix.alternatives)
        withheld = Fix(f"{first.advice} {FALLS_SHORT}".strip(), alternatives=alternatives)
        return [withheld, *(each.finding.fix for each in chosen[1:])]
    return [fix, *fixes[1:]]


def _outlook(
    mended: Sequence[Finding], changes: Sequence[Change], rehearse: Callable[[], Rehearsal | None]
) -> Outlook | None:
    context = RewriteContext(mended[0], Record(), None, {change.file.path: change.file for change in changes})
    origins = [ref for finding in mended if (ref := context.locate(finding.origin))]
    if any(finding.cause == "divergence" for finding in mended) or len(origins) < len(mended):
        return None
    try:
        rehearsal = rehearse()
    except UNFIT:  # as for a loss inside a torch.func transform
        return None
    return look_ahead(context, rehearsal, origins, changes) if rehearsal else None


def _sequels(outlook: Outlook) -> str:
    names = dict.fromkeys(
        f"the {use.name} on line {operand.node.lineno}"
        for operand, _ in outlook.sequels
        if (use := operand.ref.usage)
    )
    return f" The edit also protects {' and '.join(names)}, which would fail next." if names else ""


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
