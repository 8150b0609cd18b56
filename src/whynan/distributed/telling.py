"""Saying a thing once for the whole job, though every rank may have it to say."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from whynan.distributed.board import (
    Board,
    Unreachable,
    current_board,
    digest,
    own_rank,
    pack,
    unpack,
    wait_until,
)
from whynan.reports.text import say
from whynan.results.finding import Finding, distinct
from whynan.results.history import Alert

DEFERENCE = 1.0
"""Seconds for which a rank waits for one with a better claim."""


def is_first_to_tell(finding: Finding) -> bool:
    """Whether it falls to this rank to print a finding. The maker goes first: it has the frames to debug."""
    with contextlib.suppress(Unreachable):
        if board := current_board():
            key = _telling(board, finding.key)
            if finding.rank != board.rank:
                wait_until(lambda: board.count(key), DEFERENCE)
            if not board.claim(key):
                return False
            record(board, [finding], stopped=False)
    return True


def note_told(findings: Iterable[Finding]) -> None:
    """Count these as printed by another rank, so that every rank's next trace may tell of them again."""
    with contextlib.suppress(Unreachable):
        if board := current_board():
            for finding in findings:
                _telling(board, finding.key)


def say_once(message: str, topic: str = "") -> None:
    """Print a remark, unless another rank has made one on the same `topic`, or the very same."""
    with contextlib.suppress(Unreachable):
        if board := current_board():
            if not board.claim(_telling(board, topic or message)):
                return
        elif own_rank():  # the store has gone with the process group, so it falls to rank 0
            return
    say(message)


def warn_once(alert: Alert) -> None:
    say_once(alert.text, alert.kind)


def record(board: Board, findings: Iterable[Finding], *, stopped: bool) -> None:
    """Leave findings for whichever rank writes the report."""
    key = "findings/stopping" if stopped else "findings/passing"
    for finding in findings:
        if board.claim(f"{key}/{digest(finding.key)}"):
            board.add_line(key, pack([finding]))


def recorded(board: Board) -> list[Finding]:
    """The findings of all ranks, those that stopped the job first."""
    lines = [*board.lines("findings/stopping"), *board.lines("findings/passing")]
    return distinct(finding for line in lines for finding in unpack(line))


def _telling(board: Board, subject: object) -> str:
    """The key for one telling of `subject`. A rank's next trace may tell of it again."""
    key = f"told/{digest(subject)}"
    return f"{key}/{board.count(f'{key}/by {board.rank}', 1)}"
