"""What a capsule gets from a watcher: the step's batches and random state, and on request the model."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from whynan.capsules.saving import add_step, add_weights
from whynan.reports.text import say
from whynan.results.finding import Finding
from whynan.session.remedies import MAX_CAPSULES, Remedies
from whynan.torch_internals.measuring import local_values
from whynan.watching import batches
from whynan.watching.failure import Failure, Pass
from whynan.watching.monitor import Monitor
from whynan.watching.policy import Policy


class StepSaver:
    """It outlives the replays, so an origin that recurs at many steps has one capsule."""

    def __init__(self, monitor: Monitor, policy: Policy) -> None:
        self.remedies = Remedies(policy.settings.capsule)
        self._monitor = monitor
        self._with_weights = policy.capsule_weights
        self._wanted = policy.settings.capsule is not None
        self._filled: set[str] = set()
        self._unexplained: set[str] = set()

    def add(self, findings: list[Finding], failure: Failure) -> list[Finding]:
        """The findings, with the step in the first one's capsule."""
        if not findings:
            return findings
        first = findings[0] if findings[0].capsule else self.remedies.with_bare_capsule(findings[0])
        if first.capsule and first.capsule not in self._filled:
            self._filled.add(first.capsule)
            first = add_step(
                first, lambda: {"step": failure.step, "passes": list(map(_state, failure.passes))}
            )
            first = add_weights(first, self._weights) if self._with_weights else first
        return [first, *findings[1:]]

    def save_unexplained(self, failure: Failure) -> None:
        """Keep the first step of each symptom that is skipped with no replay, and say where."""
        headline = f"a step was skipped without a replay, because {failure.symptom.text}"
        if not self._wanted or headline in self._unexplained or len(self._unexplained) >= MAX_CAPSULES:
            return
        self._unexplained.add(headline)
        (saved,) = self.add([Finding(headline=headline, step=failure.step, symptom=failure.symptom)], failure)
        where = [f"step {failure.step} is saved in {saved.capsule}."] if saved.capsule else []
        say(" ".join([*where, *saved.notes]))

    def _weights(self) -> dict[str, Tensor]:
        named = self._monitor.parts.weights() | self._monitor.buffers_before_step()
        return {name: local_values(tensor) for name, tensor in named.items()}


def _state(each: Pass) -> dict[str, Any]:
    return {"batch": batches.as_data(each.batch), "indices": each.indices, "random": vars(each.random)}
