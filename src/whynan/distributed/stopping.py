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

from whynan.distributed.merging import merge
from whynan.distributed.print_once import DEFERENCE, record
from whynan.distributed.store import JobStore, Unreachable, job_store, pack, unpack, wait_until
from whynan.errors import NonFiniteError
from whynan.results.finding import Finding
from whynan.torch_internals.process_groups import all_groups, disconnect

# How long a rank waits, in seconds, for:
STRAGGLERS = 5.0  # the others to come to the same stop
SPEAKER = 60.0  # the report to be out, since torchrun ends every rank when one fails

Speak = Callable[[list[Finding]], object]
_LOST_CONNECTION = re.compile(r"gloo|NCCL|pair closure|Connection (closed|reset)")


class JobStop:
    """One session's part in a stop. Where the process is alone, every method does nothing."""

    def __init__(self) -> None:
        self._round: int | None = None
        self._enrolled = False
        self._groups: WeakSet[Any] = WeakSet()
        """A `finally` block may destroy them before the stop is heard of, which closes no connection."""

    def begin(self) -> None:
        """Note how many stops the job has had, so that the next is known to concern this block."""
        with contextlib.suppress(Unreachable):
            if store := job_store():
                self._round = store.count("stops")

    def enrol(self) -> None:
        """Count this rank among those that may be waiting in a collective when another stops."""
        if not self._enrolled and (store := job_store()):
            if self._round is None:
                self._round = store.count("stops")
            store.count(self._key("training"), 1)
            self._enrolled = True
            self._groups.update(all_groups())

    def withdraw(self) -> None:
        if self._enrolled:
            self._enrolled = False
            with contextlib.suppress(Unreachable):
                if store := job_store():
                    store.count(self._key("training"), -1)

    def agree(self, findings: Sequence[Finding], speak: Speak) -> NonFiniteError | None:
        """Have one rank `speak` for all, and return the error that each should raise."""
        with contextlib.suppress(Unreachable):
            if store := job_store():
                if self._round is None or self._is_another_stop(store, findings):
                    self.withdraw()
                    self._round = store.count("stops")
                store.add_line(self._key("findings"), json.dumps([store.rank, pack(findings)]))
                self.withdraw()
                if store.claim(self._key("speaker")):
                    return self._lead(store, speak)
                return self._follow(store)
        return None

    def behind(self, error: BaseException | None) -> NonFiniteError | None:
        """What to raise in place of `error`, if that is a collective which failed because of a stop."""
        if self._enrolled and is_lost_connection(error):
            with contextlib.suppress(Unreachable):
                if (store := job_store()) and store.count(self._key("speaker")):
                    return self._follow(store)
        return None

    def _key(self, name: str) -> str:
        return f"stop/{self._round}/{name}"

    def _is_another_stop(self, store: JobStore, findings: Sequence[Finding]) -> bool:
        """Whether this round is over, and its report did not cover what this rank has found since."""
        outcome = store.read(self._key("outcome"))
        if outcome is None or findings[0].origin is None:
            return False
        return findings[0].key not in {each.key for each in unpack(json.loads(outcome)[2])}

    def _lead(self, store: JobStore, speak: Speak) -> NonFiniteError:
        training, posts = self._key("training"), self._key("findings")
        all_came = wait_until(lambda: store.count(self._key("speaker")) >= store.size, STRAGGLERS)
        together = all_came or store.count(training) <= 0
        findings = merge({rank: unpack(post) for rank, post in map(json.loads, store.lines(posts))})
        record(store, findings, stopped=True)
        speak(findings)
        store.count("stops", 1)
        store.post(self._key("outcome"), json.dumps([store.rank, together, pack(findings)]))
        self._leave(store, together)
        return printed_error(findings, store.rank, together)

    def _follow(self, store: JobStore) -> NonFiniteError | None:
        if (outcome := store.read(self._key("outcome"), SPEAKER)) is None:
            return None
        speaker, together, findings = json.loads(outcome)
        self._leave(store, together)
        return printed_error(unpack(findings), speaker, together)

    def _leave(self, store: JobStore, together: bool) -> None:
        self.withdraw()
        if not together:
            disconnect({*self._groups, *all_groups()})
        with contextlib.suppress(Unreachable):
            informed = self._key("informed")
            store.count(informed, 1)
            if store.rank == 0:  # the store may live in this process, so the others get time to read it
                wait_until(lambda: store.count(informed) >= store.size, DEFERENCE)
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
