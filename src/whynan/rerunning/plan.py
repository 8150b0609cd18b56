"""The folder through which a rerun is told what to do, and tells how it is going."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from whynan.rerunning.random_state import RandomStart
from whynan.results import codec, files
from whynan.results.finding import Finding

POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class RerunPlan:
    """What the new process is to do."""

    arguments: tuple[str, ...]
    """The arguments for `whynan run`."""
    last_step: int | None
    random: RandomStart
    saves_capsules: bool = False
    patched: dict[str, str] = field(default_factory=dict)
    """For each edited file, the file that holds its new content."""


@dataclass(frozen=True)
class Sighting:
    """The findings of one symptom, and when it showed. A finding's own step is that of its origin."""

    step: int
    """The updates that had been applied, in all jobs."""
    findings: tuple[Finding, ...]


class RerunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.report, self.errors, self.capsules = path / "report.json", path / "stderr", path / "capsules"
        self._plan, self._step, self._sightings = path / "plan.json", path / "step", path / "sightings"

    def write_plan(self, plan: RerunPlan) -> None:
        self._plan.write_text(json.dumps(codec.encode(plan)))

    def plan(self) -> RerunPlan:
        return codec.decode(RerunPlan, files.read_json(self._plan, 1 << 24), "plan")

    def write_step(self, step: int) -> None:
        self._step.write_text(str(step))

    def step(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(self._step.read_text())
        return None

    def add_sighting(self, sighting: Sighting) -> None:
        with self._sightings.open("ab", buffering=0) as file:  # One write, since several processes may add.
            file.write(json.dumps(codec.encode(sighting)).encode() + b"\n")

    def sightings(self) -> list[Sighting]:
        found = []
        with contextlib.suppress(OSError, ValueError):  # The last line may be half written.
            for line in self._sightings.read_bytes().splitlines():
                found.append(codec.decode(Sighting, json.loads(line), "sighting"))
        return found
