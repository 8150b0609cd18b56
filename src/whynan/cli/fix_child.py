"""The process of one attempt by `whynan fix`: `whynan run` with drafts, fixed seeds and a last step."""

from __future__ import annotations

import itertools
import math
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from whynan.cli import main
from whynan.repair import attempts
from whynan.repair.overlay import Overlay, fix_seeds


def run(folder: Path) -> int:
    plan = attempts.read_plan(folder)
    Overlay({path: Path(draft).read_bytes() for path, draft in plan.drafts.items()}).install()
    fix_seeds(plan.seed)
    steps, told_at = itertools.count(1), -math.inf

    def after_step(*_: object) -> None:
        nonlocal told_at
        step = next(steps)
        if time.monotonic() - told_at > attempts.POLL_SECONDS:
            told_at = time.monotonic()
            (folder / attempts.PROGRESS).write_text(str(step))
        if plan.last_step is not None and step > plan.last_step:
            raise SystemExit(0)

    register_optimizer_step_post_hook(after_step)
    return main(["run", "--json", str(folder / attempts.REPORT), *plan.arguments])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
