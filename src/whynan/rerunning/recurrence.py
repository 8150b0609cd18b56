"""Which finding calls for a rerun, and whether a rerun has met that same failure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from whynan.rerunning.plan import Sighting
from whynan.results.finding import Finding
from whynan.results.history import History, compare
from whynan.results.report import Report

_LEAVES_TORCH = ("escape", "decision", "test")
"""The symptoms of a value that the program takes out or looks at. Only a tracer sees all of them."""
_FOLLOWS_A_BAD_PASS = ("gradient", "parameter", "scale")


def _is_explained(finding: Finding) -> bool:
    return finding.origin is not None or finding.divergence is not None


def explains(sighting: Sighting, *, traced_from: int) -> bool:
    """Return whether a rerun has seen the value made.

    An infinity that was there before the trace is taken for a mask's, though no line was seen to write it.
    """
    finding = sighting.findings[0]
    has_writer = any(related.role == "wrote-the-mask" for related in finding.related)
    may_be_older = traced_from > 0 and finding.cause == "infinite-constant" and not has_writer
    return _is_explained(finding) and not may_be_older


def needing_a_rerun(findings: Sequence[Finding], *, has_stopped: bool) -> Finding | None:
    """Return the first finding that blames no line. Of a run that `has_stopped`, only the one that did it."""
    if any(finding.divergence for finding in findings):
        return None
    candidates = findings[:1] if has_stopped else findings
    return next((each for each in candidates if not _is_explained(each) and each.step is not None), None)


def steps_to_trace_from(step: int, first_step: int = 0) -> Iterator[int]:
    """Yield `step`, then 1, 10, 100... steps earlier as long as the run has those, and at last 0."""
    back = 0
    while step - back > first_step:
        yield step - back
        back = back * 10 or 1
    yield 0


@dataclass(frozen=True)
class Original:
    """The failure of the first run."""

    finding: Finding
    report: Report

    @property
    def step(self) -> int:
        return self.finding.step_in_all_jobs

    @property
    def first_step(self) -> int:
        """The step at which the run began, which is not 0 if it resumed from a checkpoint."""
        history = None if self.finding.earlier_steps else self.report.history
        return min((step for each in history.series for step in each.steps[:1]), default=0) if history else 0

    @property
    def only_escapes(self) -> bool:
        """Whether a tracer says nothing of it if the value was made before tracing began."""
        return self.finding.symptom is not None and self.finding.symptom.kind in _LEAVES_TORCH

    def is_repeated_by(self, sighting: Sighting) -> bool:
        """Return whether a sighting has the same symptom, at the same step and line."""
        first, again = self.finding.symptom, sighting.findings[0].symptom
        if first is None or again is None or first.kind != again.kind or sighting.step != self.step:
            return False
        lines = {(place.file, place.line) for place in (first.place, again.place) if place}
        return len(lines) < 2

    def among(self, sightings: Sequence[Sighting], *, is_same_course: bool) -> Sighting | None:
        """Return the sighting of this failure, if there is one.

        A tracer sees more than a watcher, so it may meet the value sooner. That counts only in a rerun that
        has taken the same course, and in which nothing else could be meant.
        """
        if repeat := next(filter(self.is_repeated_by, sightings), None):
            return repeat
        known = {finding.key for finding in self.report.findings if finding is not self.finding}
        sooner = {
            each.findings[0].key: each
            for each in sightings
            if each.findings[0].key not in known and self._leads_here(each)
        }
        return next(iter(sooner.values())) if is_same_course and len(sooner) == 1 else None

    def _leads_here(self, sighting: Sighting) -> bool:
        first, again = self.finding.symptom, sighting.findings[0].symptom
        if first is None or again is None:
            return False
        if again.kind == "parameter":  # A bad weight stays bad. It shows once its update has been counted.
            return sighting.step <= self.step + 1
        if again.kind == "buffer":  # So does a buffer, but training need not read it.
            is_read = self.finding.subject is not None and self.finding.subject.kind == "buffer"
            return sighting.step <= self.step and (is_read or first.kind in ("buffer", *_LEAVES_TORCH))
        if sighting.step != self.step:
            return False
        if again.kind in _LEAVES_TORCH:
            return first.kind in _LEAVES_TORCH
        return again.kind == first.kind or (
            again.kind in ("loss", "gradient") and first.kind in _FOLLOWS_A_BAD_PASS
        )

    def parts_from(self, rerun: Report | None) -> int | None:
        """Return the first step at which a rerun's loss is known to differ from the first run's."""
        ours, theirs = self.report.history, rerun and rerun.history
        if not (ours and theirs) or self.finding.earlier_steps:  # The histories may be of different jobs.
            return None
        gap = compare(_losses(ours), _losses(theirs)).first_difference
        return gap.step if gap and gap.step < self.step else None


def _losses(history: History) -> History:
    return replace(history, series=tuple(each for each in history.series if each.quantity == "loss"))
