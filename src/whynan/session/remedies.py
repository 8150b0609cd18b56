"""Adding edits and a capsule to a finding. Both need the operands, which the tracer may let go before a symptom."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whynan.capsules.saving import save
from whynan.capsules.slicing import Excerpt, excerpt
from whynan.repair.suggest import with_edits
from whynan.results.finding import Cause, Finding, Fix
from whynan.results.history import History
from whynan.tracing.sources import Source


@dataclass(frozen=True)
class Keepsake:
    """What was made of a source's evidence while it was still there."""

    cause: Cause | None
    fix: Fix | None
    excerpt: Excerpt | None


class Remedies:
    def __init__(self, capsule: str | os.PathLike[str] | None) -> None:
        self._directory = (
            None if capsule is None else Path(capsule).absolute()
        )  # the program may change folder
        self._fixes: dict[object, Fix | None] = {}
        self._capsules: dict[object, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Remedies, (self._directory,)  # a DataLoader worker starts afresh

    def keep(self, source: Source, account: Finding) -> Keepsake:
        """Most such sources are harmless and come again at every step, so each line's edits are tried once."""
        if source.key not in self._fixes:
            self._fixes[source.key] = with_edits(account, source.evidence, None).fix
        kept = None if self._directory is None else excerpt(account, source.evidence)
        return Keepsake(account.cause, self._fixes[source.key], kept)

    def add(self, finding: Finding, source: Source | None, history: History | None) -> Finding:
        evidence, kept = (source.evidence, source.keepsake) if source else (None, None)
        early = kept if isinstance(kept, Keepsake) and evidence is None else None
        if (
            early
            and early.cause == finding.cause
            and early.fix
            and (early.fix.edits or early.fix.alternatives)
        ):
            finding = dataclasses.replace(finding, fix=early.fix)
        else:
            finding = with_edits(finding, evidence, history)
        if self._directory is None:
            return finding
        if finding.key in self._capsules:
            return dataclasses.replace(finding, capsule=self._capsules[finding.key])
        finding = save(finding, (early and early.excerpt) or excerpt(finding, evidence), self._directory)
        if finding.capsule:
            self._capsules[finding.key] = finding.capsule
        return finding
