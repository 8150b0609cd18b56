"""Stopping every rank when one has found a symptom, with one report and no rank left waiting.

The ranks that have a symptom post their findings. The first of them waits a little for the others,
merges the posts, prints and posts the outcome. A rank that has not come by then is probably inside
a collective which will never end, so the connections are broken, and it reads the outcome instead.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from whynan.distributed.board import Board, Unreachable, current_board, pack, unpack, wait_until
from whynan.distributed.merging import merge
from whynan.distributed.telling import DEFERENCE, record
from whynan.errors import NonFiniteError
from whynan.results.finding import Finding
from whynan.torch_internals.process_groups import all_groups, disconnect

# How long a rank waits, in seconds, for:
STRAGGLERS = 5.0  # the others to come to the same stop
SPEAKER = 60.0  # the report to be out, since torchrun ends every rank when one fails

Speak = Callable[[list[Finding]], object]
_LOST_CONNECTION = re.compile(r"gloo|NCCL|pair closure|Connection (closed|reset)")


class Stop:
    """One traced stretch's part in a stop. Where the process is alone, every method does nothing."""

    def __init__(self) -> None:
        self._round: int | None = None
        self._enrolled = False
        self._groups: WeakSet[Any] = WeakSet()
        """A `finally` block may destroy them before the stop is heard of, which closes no connection."""
        with contextlib.suppress(Unreachable):
            if board := current_board():
                self._round = board.count("stops")

    def enrol(self) -> None:
        """Count this rank among those that may be waiting in a collective when another stops."""
        if not self._enrolled and (board := current_board()):
            if self._round is None:
                self._round = board.count("stops")
            board.count(self._key("training"), 1)
            self._enrolled = True
            self._groups.update(all_groups())

    def withdraw(self) -> None:
        if self._enrolled:
            self._enrolled = False
            with contextlib.suppress(Unreachable):
                if board := current_board():
                    board.count(self._key("training"), -1)

    def agree(self, findings: Sequence[Finding], speak: Speak) -> NonFiniteError | None:
        """Have one rank `speak` for all, and return the error that each should raise."""
        with contextlib.suppress(Unreachable):
            if board := current_board():
                if self._round is None or self._is_another_stop(board, findings):
                    self.withdraw()
                    self._round = board.count("stops")
                board.add_line(self._key("findings"), json.dumps([board.rank, pack(findings)]))
                self.withdraw()
                if board.claim(self._key("speaker")):
                    return self._lead(board, speak)
                return self._follow(board)
        return None

    def behind(self, error: BaseException | None) -> NonFiniteError | None:
        """What to raise in place of `error`, if that is a collective which failed because of a stop."""
        if self._enrolled and is_lost_connection(error):
            with contextlib.suppress(Unreachable):
                if (board := current_board()) and board.count(self._key("speaker")):
                    return self._follow(board)
        return None

    def _key(self, name: str) -> str:
        return f"stop/{self._round}/{name}"

    def _is_another_stop(self, board: Board, findings: Sequence[Finding]) -> bool:
        """Whether this round is over, and its report did not cover what this rank has found since."""
        outcome = board.read(self._key("outcome"))
        if outcome is None or findings[0].origin is None:
            return False
        return findings[0].key not in {each.key for each in unpack(json.loads(outcome)[2])}

    def _lead(self, board: Board, speak: Speak) -> NonFiniteError:
        training, posts = self._key("training"), self._key("findings")
        all_came = wait_until(lambda: board.count(self._key("speaker")) >= board.size, STRAGGLERS)
        together = all_came or board.count(training) <= 0
        findings = merge({rank: unpack(post) for rank, post in map(json.loads, board.lines(posts))})
        record(board, findings, stopped=True)
        speak(findings)
        board.count("stops", 1)
        board.post(self._key("outcome"), json.dumps([board.rank, together, pack(findings)]))
        self._leave(board, together)
        return printed_error(findings, board.rank, together)

    def _follow(self, board: Board) -> NonFiniteError | None:
        if (outcome := board.read(self._key("outcome"), SPEAKER)) is None:
            return None
        speaker, together, findings = json.loads(outcome)
        self._leave(board, together)
        return printed_error(unpack(findings), speaker, together)

    def _leave(self, board: Board, together: bool) -> None:
        self.withdraw()
        if not together:
            disconnect({*self._groups, *all_groups()})
        with contextlib.suppress(Unreachable):
            informed = self._key("informed")
            board.count(informed, 1)
            if board.rank == 0:  # the store may live in this process, so the others get time to read it
                wait_until(lambda: board.count(informed) >= board.size, DEFERENCE)
        self._round = None


def is_lost_connection(error: BaseException | None) -> bool:
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, NonFiniteError)
    return is_torchs and bool(_LOST_CONNECTION.search(str(error)))


def printed_error(findings: Sequence[Finding], speaker: int, connected: bool = True) -> NonFiniteError:
    """An error with all its findings and a short message, so that not every rank prints the report."""
    error, first = NonFiniteError(*findings), findings[0]
    where = "" if first.rank is None else f", on rank {first.rank}"
    closed = "" if connected else " The process group was closed, to free the ranks that were waiting in it."
    error.args = (f"{first.headline}{where}. Rank {speaker} has printed the report.{closed}",)
    error.was_printed = True
    return error
