"""Explaining a bad value as it leaves a DataLoader's worker.

This and a collective are the only places where a value is explained before it is known to matter. Its
operands and its code objects stay in the worker, which will have moved on by the time it does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from whynan.capsules.slicing import Reproduction, find_reproduction
from whynan.diagnosis.explain_origin import explain_origin
from whynan.graph.calls import Call
from whynan.repair.choose_fix import choose_fix
from whynan.results.finding import Finding, Fix
from whynan.torch_internals.dispatch import plain_torch
from whynan.tracing.origins import Flow, Origin, OriginKind
from whynan.tracing.surroundings import Surroundings


@dataclass(frozen=True)
class ExportedOrigin:
    finding: Finding
    fix: Fix | None = None
    """The edit for it, as long as the symptom does not change its cause."""
    reproduction: Reproduction | None = None


class FindingExporter:
    def __init__(
        self, capsule: Path | None, before_collective: Callable[[Call, list[Flow]], None] | None
    ) -> None:
        self._capsule = capsule
        self._before_collective = before_collective
        self._first: dict[object, ExportedOrigin] = {}
        """Such origins are mostly harmless and come with every batch, so each one's edit is made once."""

    def before_collective(self, call: Call, sent: list[Flow]) -> None:
        if self._before_collective:
            self._before_collective(call, sent)

    def export(self, origin: Origin, around: Surroundings) -> ExportedOrigin:
        with plain_torch():
            finding = explain_origin(origin, around)
        if origin.kind is not OriginKind.COMPUTED or (evidence := origin.evidence) is None:
            return ExportedOrigin(finding)
        if origin.key not in self._first:
            reproduction = None if self._capsule is None else find_reproduction(finding, evidence)
            self._first[origin.key] = ExportedOrigin(
                finding, choose_fix(finding, evidence).finding.fix, reproduction
            )
        return replace(self._first[origin.key], finding=finding)

    def for_worker(self) -> Callable[[], FindingExporter]:
        return functools.partial(FindingExporter, self._capsule, None)
