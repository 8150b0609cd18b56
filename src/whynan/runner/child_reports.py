"""The folder in which a program's child processes leave their findings for `whynan run` to report."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import tempfile
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from whynan.results import report
from whynan.results.codec import FormatError
from whynan.results.finding import Finding, distinct
from whynan.results.report import Report


@dataclass(frozen=True)
class ChildReports:
    """A child may outlive the folder, and then keeps its findings to itself."""

    folder: Path

    @classmethod
    def create(cls, options: dict[str, Any]) -> ChildReports:
        folder = Path(tempfile.mkdtemp(prefix="whynan-"))
        (folder / "options").write_text(json.dumps(options, default=str))
        return cls(folder)

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = json.loads((self.folder / "options").read_text())
        return options

    def claim_printing(self, finding: Finding) -> bool:
        """Leave a finding at once, since a pool kills its workers, and say whether it is news."""
        name = hashlib.sha256(repr(finding.key).encode()).hexdigest()
        try:
            (self.folder / name).touch(exist_ok=False)
            report.save(Report(findings=(finding,)), self.folder / f"told-{name}.json")
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def leave(self, whole: Report, rank: int | None, *, stopped: bool) -> None:
        name = f"{'aborted' if stopped else 'ended'}-{rank or 0:06}-{uuid.uuid4().hex}.json"
        with contextlib.suppress(OSError):
            report.save(whole, self.folder / name)

    def add_to(self, own: Report) -> Report:
        """`own` with what the children left: those that were stopped first, then by rank."""
        left = []
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(FormatError):
                left.append(report.load(path))
        histories = (each.history for each in (own, *left) if each.history and each.history.steps)
        return replace(
            own,
            findings=tuple(distinct(finding for each in (*left, own) for finding in each.findings)),
            notes=tuple(dict.fromkeys(note for each in (own, *left) for note in each.notes)),
            history=next(histories, own.history),
        )

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
