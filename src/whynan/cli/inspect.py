"""`whynan inspect CHECKPOINT...`: which tensors hold NaN or Inf, and where to resume."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from whynan.cli import FOUND, MISUSED
from whynan.reports.text import say, show
from whynan.results.checkpoints import Flaw


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="CHECKPOINT",
        help="a torch or safetensors file, a checkpoint's folder, or a folder of checkpoints",
    )


def execute(options: argparse.Namespace) -> int:
    from whynan.checkpoints.examining import examine
    from whynan.checkpoints.folders import checkpoints_at
    from whynan.checkpoints.stored import Unreadable
    from whynan.checkpoints.timeline import line_up
    from whynan.reports.checkpoints import checkpoint_lines, timeline_lines

    refused: list[str] = []

    @contextmanager
    def refusing(path: Path) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            say(f"cannot read {path}: {error}")
            refused.append(str(path))

    paths: dict[str, Path] = {}  # A link such as last.ckpt is the same checkpoint as its target.
    for given in options.paths:
        with refusing(given):
            for path in checkpoints_at(given):
                paths.setdefault(os.path.realpath(path), path)
    checkpoints = []
    for path in paths.values():
        with refusing(path):
            checkpoints.append(examine(path))

    if len(checkpoints) > 1:
        show(timeline_lines(line_up(checkpoints), refused), sys.stdout)
    elif checkpoints:
        show(checkpoint_lines(checkpoints[0]), sys.stdout)
    if any(checkpoint.worst is Flaw.NON_FINITE for checkpoint in checkpoints):
        return FOUND
    return MISUSED if refused else 0
