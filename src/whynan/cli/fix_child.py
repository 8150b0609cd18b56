"""The process of one attempt by `whynan fix`: `whynan run` with drafts, fixed seeds and a last step."""

from __future__ import annotations

import itertools
import math
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from whynan.cli import main
from whynan.repair.script import process
from whynan.repair.script.import_overlay import ImportOverlay, fix_seeds


def run(folder: Path) -> int:
    plan = process.read_plan(folder)
    ImportOverlay(
        {path: Path(patched_file).read_bytes() for path, patched_file in plan.patched.items()}
    ).install()
    fix_seeds(plan.seed)
    steps, told_at = itertools.count(1), -math.inf

    def after_step(*_: object) -> None:
        nonlocal told_at
        step = next(steps)
        if time.monotonic() - told_at > process.POLL_SECONDS:
            told_at = time.monotonic()
            (folder / process.PROGRESS).write_text(str(step))
        if plan.last_step is not None and step > plan.last_step:
            raise SystemExit(0)

    register_optimizer_step_post_hook(after_step)
    return main(["run", "--json", str(folder / process.REPORT), *plan.arguments])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
