"""Saying a thing once for the whole job, though every rank may have it to say."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from whynan.distributed.store import (
    JobStore,
    Unreachable,
    digest,
    job_store,
    own_rank,
    pack,
    unpack,
    wait_until,
)
from whynan.reports.text import say
from whynan.results.finding import Finding, distinct

DEFERENCE = 1.0
"""Seconds for which a rank waits for one with a better claim."""


def claim_printing(finding: Finding) -> bool:
    """Whether it falls to this rank to print a finding. The maker goes first: it has the frames to debug."""
    with contextlib.suppress(Unreachable):
        if store := job_store():
            key = _telling(store, finding.key)
            if finding.rank != store.rank:
                wait_until(lambda: store.count(key), DEFERENCE)
            if not store.claim(key):
                return False
            record(store, [finding], stopped=False)
    return True


def mark_printed(findings: Iterable[Finding]) -> None:
    """Count these as printed by another rank, so that every rank's next trace may tell of them again."""
    with contextlib.suppress(Unreachable):
        if store := job_store():
            for finding in findings:
                _telling(store, finding.key)


def say_once(message: str, topic: str = "") -> None:
    """Print a remark, unless another rank has made one on the same `topic`, or the very same."""
    with contextlib.suppress(Unreachable):
        if store := job_store():
            if not store.claim(_telling(store, topic or message)):
                return
        elif own_rank():  # the store has gone with the process group, so it falls to rank 0
            return
    say(message)


def record(store: JobStore, findings: Iterable[Finding], *, stopped: bool) -> None:
    """Leave findings for whichever rank writes the report."""
    key = "findings/stopping" if stopped else "findings/passing"
    for finding in findings:
        if store.claim(f"{key}/{digest(finding.key)}"):
            store.add_line(key, pack([finding]))


def recorded(store: JobStore) -> list[Finding]:
    """The findings of all ranks, those that stopped the job first."""
    lines = [*store.lines("findings/stopping"), *store.lines("findings/passing")]
    return distinct(finding for line in lines for finding in unpack(line))


def _telling(store: JobStore, subject: object) -> str:
    """The key for one telling of `subject`. A rank's next trace may tell of it again."""
    key = f"told/{digest(subject)}"
    return f"{key}/{store.count(f'{key}/by {store.rank}', 1)}"
