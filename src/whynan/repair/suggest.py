"""Choosing the edits that a finding offers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from whynan.repair.rewrites import REWRITES
from whynan.repair.scene import Repair, Scene
from whynan.repair.source import edits_for
from whynan.repair.steps import Record
from whynan.results.finding import Finding, Fix
from whynan.results.history import History
from whynan.torch_internals.workbench import aside
from whynan.tracing.evidence import Evidence

MOST_EDITS = 4
MOST_ELEMENTS = 1 << 25
"""A trial holds about ten copies of the operands, so larger ones get none."""


def with_edits(finding: Finding, evidence: Evidence | None, history: History | None) -> Finding:
    """The finding with the best edit in its fix and the others as alternatives. It never raises."""
    if finding.cause is None or finding.origin is None:
        return finding
    try:
        return aside(lambda: _mended(Scene(finding, Record.of(evidence), history)))
    except Exception as error:
        return _noted(finding, f"No edit is offered, because looking for one failed: {error!r}")


def _mended(scene: Scene) -> Finding:
    finding, record = scene.finding, scene.record
    steps = [step for step in (record.forward, record.culprit) if step]
    if any(tensor.numel() > MOST_ELEMENTS for step in steps for tensor in step.call.inputs()):
        finding = _noted(
            finding, f"No edit was tried on the operands: one has over {MOST_ELEMENTS:,} elements."
        )
        scene = dataclasses.replace(scene, record=Record())
    offers = sorted(_offers(scene), key=lambda offer: offer[0].needs_a_run)[:MOST_EDITS]
    if not offers:
        return finding
    fixes = [fix for _, fix in offers]
    best = (finding.fix or Fix("")) if offers[0][0].needs_a_run else fixes.pop(0)
    return dataclasses.replace(finding, fix=dataclasses.replace(best, alternatives=tuple(fixes)))


def _offers(scene: Scene) -> Iterator[tuple[Repair, Fix]]:
    seen = set()
    for rewrite in REWRITES:
        for repair in rewrite(scene):
            edits = edits_for(repair.changes)
            if edits and edits not in seen:
                seen.add(edits)
                yield repair, Fix(repair.advice, edits, repair.trial, repair.caveat)


def _noted(finding: Finding, note: str) -> Finding:
    return dataclasses.replace(finding, notes=(*finding.notes, note))
