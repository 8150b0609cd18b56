"""The process of one rerun by `whynan fix`: `whynan run` with edited files, fixed seeds and a last step."""

from __future__ import annotations

import math
import sys
import time
from pathlib import Path

from whynan import overlay
from whynan.cli import main
from whynan.events.listener import Listener, Update
from whynan.events.subscriptions import subscribed
from whynan.repair.script import process
from whynan.repair.script.import_overlay import ImportOverlay, fix_seeds
from whynan.tracing.thread import traced_thread


class _Progress(Listener):
    """Writes the session's step count where `whynan fix` can read it, and ends the run at its last step."""

    def __init__(self, file: Path, last_step: int | None) -> None:
        self._file, self._last_step = file, last_step
        self._written_at = -math.inf

    def before_update(self, update: Update) -> None:
        if (thread := traced_thread()) is None:
            return
        step = thread.tracer.steps.in_all_jobs
        if time.monotonic() - self._written_at > process.POLL_SECONDS:
            self._written_at = time.monotonic()
            self._file.write_text(str(step))
        if self._last_step is not None and step >= self._last_step:
            raise SystemExit(0)


def run(folder: Path) -> int:
    overlay.enter()
    plan = process.read_plan(folder)
    ImportOverlay({path: Path(edited).read_bytes() for path, edited in plan.patched.items()}).install()
    fix_seeds(plan.seed)
    with subscribed(_Progress(folder / process.PROGRESS, plan.last_step)):
        return main(["run", "--json", str(folder / process.REPORT), *plan.arguments])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
