"""One traced run of the user's script in a process of its own, with edits in memory."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from whynan.overlay import scratch_overlay
from whynan.repair.script.patched_files import PatchedFiles
from whynan.results import codec, files, report
from whynan.results.codec import FormatError
from whynan.results.finding import Finding
from whynan.results.report import Report

PLAN, REPORT, PROGRESS, ERRORS = "plan.json", "report.json", "progress", "stderr"
POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class RerunPlan:
    """What the child process is to do."""

    arguments: tuple[str, ...]
    """The arguments for `whynan run`."""
    patched: dict[str, str]
    """For each edited file, the file that holds its new content."""
    seed: int
    last_step: int | None


@dataclass(frozen=True)
class ScriptRun:
    """How one run of the script ended."""

    report: Report | None
    status: int
    last_error: str
    """The last line that the script wrote to stderr."""

    @property
    def failure(self) -> Finding | None:
        return self.report.findings[0] if self.report and self.report.findings else None

    @property
    def steps(self) -> int:
        return self.report.history.steps if self.report and self.report.history else 0


def rerun_script(
    child: str,
    arguments: Sequence[str],
    seed: int,
    patched: PatchedFiles,
    last_step: int | None,
    on_step: Callable[[int], None],
) -> ScriptRun:
    """Run the script in the module `child`, which is given a folder with the plan.

    Its output is hidden. It runs under a new overlay, so each run starts from the user's files as they are.
    """
    with scratch_overlay() as overlay:
        folder = overlay.shared_folder
        copies = {str(path): str(folder / f"patched-{index}") for index, path in enumerate(patched)}
        for path, patched_file in patched.items():
            Path(copies[str(path)]).write_bytes(patched_file.content)
        plan = RerunPlan(arguments=tuple(arguments), patched=copies, seed=seed, last_step=last_step)
        (folder / PLAN).write_text(json.dumps(codec.encode(plan)))
        with (folder / ERRORS).open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", child, str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env={"PYTHONHASHSEED": str(seed), **overlay.environment},
            )
        try:
            while not _ends_soon(process):
                with contextlib.suppress(OSError, ValueError):
                    on_step(int((folder / PROGRESS).read_text()))
        finally:
            process.kill()
            process.wait()
        return ScriptRun(_report(folder), process.returncode, _last_line(folder / ERRORS))


def read_plan(folder: Path) -> RerunPlan:
    return codec.decode(RerunPlan, files.read_json(folder / PLAN, 1 << 24), "plan")


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _report(folder: Path) -> Report | None:
    try:
        written = report.load(folder / REPORT)
        return written if written.complete or written.findings else None
    except FormatError:
        return None


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        rows = file.read().decode(errors="replace").strip().splitlines()
    return next((row for row in reversed(rows) if not row.startswith("whynan: ")), rows[-1] if rows else "")
