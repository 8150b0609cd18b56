"""Adding edits and a capsule to a finding. Both need operands, which the tracer may let go early."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whynan.capsules.saving import save
from whynan.capsules.slicing import Reproduction, find_reproduction
from whynan.graph.evidence import Evidence
from whynan.graph.sites import place_of
from whynan.repair.choose_fix import ChosenFix, choose_fix
from whynan.repair.combine_fixes import combine_fixes
from whynan.results.finding import Cause, Finding, Fix
from whynan.results.history import History
from whynan.torch_internals.clean_thread import run_in_clean_thread
from whynan.tracing.alarms import Alarm
from whynan.tracing.origins import Origin, OriginKind
from whynan.tracing.tracer import Tracer

MAX_CAPSULES = 20
"""For one trace or watcher, so that a run which goes on after failures cannot fill the disk."""


@dataclass(frozen=True)
class Keepsake:
    """What was made of an origin's evidence while it was still there."""

    cause: Cause | None
    fix: Fix | None
    excerpt: Reproduction | None


class Remedies:
    def __init__(self, capsule: str | os.PathLike[str] | None) -> None:
        self._directory = None if capsule is None else Path(capsule)
        self._keepsakes: dict[object, Keepsake] = {}
        self._suggestions: dict[object, ChosenFix] = {}
        self._joined: dict[object, list[Fix | None]] = {}
        self._capsules: dict[object, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Remedies, (self._directory,)  # a DataLoader worker starts afresh

    def keep(self, origin: Origin, account: Finding) -> Keepsake:
        """Most such origins are harmless and come at every step, so each line is worked on once."""
        if origin.key not in self._keepsakes:
            fix = choose_fix(account, origin.evidence).finding.fix
            kept = None if self._directory is None else find_reproduction(account, origin.evidence)
            self._keepsakes[origin.key] = Keepsake(account.cause, fix, kept)
        return self._keepsakes[origin.key]

    def add(
        self, finding: Finding, origin: Origin | None, history: History | None, tracer: Tracer
    ) -> Finding:
        """The finding with its edits and its capsule."""
        evidence, kept = (origin.evidence, origin.keepsake) if origin else (None, None)
        early = kept if isinstance(kept, Keepsake) and evidence is None else None
        if origin is not None and origin.kind is not OriginKind.COMPUTED:
            with tracer.guarded("find the operands of the failing op"):
                evidence = run_in_clean_thread(lambda: _where_harm_was_done(finding, tracer)) or evidence
        fix = early.fix if early and early.cause == finding.cause else None
        if fix and (fix.edits or fix.alternatives):
            suggestion = ChosenFix(dataclasses.replace(finding, fix=fix))
        else:
            suggestion = choose_fix(finding, evidence, history, tuple(tracer.tape.calls))
        self._suggestions[finding.key] = suggestion
        return self._with_capsule(suggestion.finding, evidence, early.excerpt if early else None)

    def together(self, findings: list[Finding], alarm: Alarm, tracer: Tracer) -> list[Finding]:
        """The findings of one symptom, with edits that can all be made at once and carry the step through."""
        keys = tuple(finding.key for finding in findings)
        if keys and keys not in self._joined:
            suggestions = [self._suggestions.get(f.key, ChosenFix(f)) for f in findings]
            evidence = alarm.flows[0].origin.evidence if alarm.flows else None
            self._joined[keys] = combine_fixes(suggestions, alarm.roots, tuple(tracer.tape.calls), evidence)
        pairs = zip(findings, self._joined.get(keys, ()), strict=True)
        return [dataclasses.replace(finding, fix=fix) for finding, fix in pairs]

    def with_bare_capsule(self, finding: Finding) -> Finding:
        """The finding with a capsule that has no ops, for a failure that no trace has explained."""
        return self._with_capsule(
            finding, None, Reproduction(why_no_slice="no op was seen to make the bad value")
        )

    def _with_capsule(
        self, finding: Finding, evidence: Evidence | None, early: Reproduction | None
    ) -> Finding:
        if self._directory is None:
            return finding
        if finding.key in self._capsules:
            return dataclasses.replace(finding, capsule=self._capsules[finding.key])
        if len(self._capsules) >= MAX_CAPSULES:
            return finding.noted(f"No capsule was saved: a run saves at most {MAX_CAPSULES}.")
        finding = save(finding, early or find_reproduction(finding, evidence), self._directory)
        if finding.capsule:
            self._capsules[finding.key] = finding.capsule
        return finding


def _where_harm_was_done(finding: Finding, tracer: Tracer) -> Evidence | None:
    """A mask or missing data is no fault until some op uses it. That op may still be on the tape."""
    origin = finding.origin
    if origin is None or finding.cause not in ("masked-branch", "infinite-constant"):
        return None
    for call in reversed(tuple(tracer.tape.calls)):
        if call.site.step != finding.step:
            break
        place = place_of(call.site) if call.site.node is None else None
        if place is None or place.span() != origin.span() or call.op.is_view:
            continue
        for output, result in enumerate(call.outputs()):
            if (bad := ~result.isfinite()).any():
                ancestors = tracer.tape.ancestors(call.inputs(), call.site.clock)
                return Evidence(call, output, bad, result[bad][0], tracer.labels.writes, ancestors)
    return None
