"""The end of a job: which rank writes the report, and which may exit with a failing status."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from whynan.distributed.print_once import post_findings, posted_findings
from whynan.distributed.stopping import REPORT_TIMEOUT, STRAGGLER_TIMEOUT, is_lost_connection
from whynan.distributed.store import JobStore, Unreachable, job_store, own_rank, wait_until
from whynan.errors import NonFiniteError
from whynan.results.finding import Finding


@dataclass(frozen=True)
class Outlet:
    """Where the report goes."""

    write: Callable[[Sequence[Finding]], None]
    is_untouched: Callable[[], bool]
    """Whether no other process has written it since this one began."""


def finish(findings: Sequence[Finding], ending: BaseException | None, outlet: Outlet | None) -> bool:
    """See that the report is written, and say whether this process's exit status should tell of a finding.

    torchrun ends every rank as soon as one fails. So of the ranks whose program ran to its end,
    only the last may fail for a finding, and a rank that has crashed waits until the report is out.
    Ranks that stop together wait for one another, so that each gets to run its `finally` blocks.
    """
    with contextlib.suppress(Unreachable):
        if store := job_store():
            return _finish_together(store, findings, ending, outlet)
    if outlet and _writes_unadvised(findings, ending, outlet):
        outlet.write(findings)
    return bool(findings)


def _finish_together(
    store: JobStore, findings: Sequence[Finding], ending: BaseException | None, outlet: Outlet | None
) -> bool:
    crashed = ending is not None and not (isinstance(ending, SystemExit) and not ending.code)
    post_findings(store, findings, stopped=isinstance(ending, NonFiniteError))
    store.count("finished", 1)
    is_writer = outlet is not None and store.rank == 0  # its history compares from run to run
    if (is_writer and not crashed) or (isinstance(ending, NonFiniteError) and ending.was_printed):
        wait_until(lambda: store.count("finished") >= store.size, STRAGGLER_TIMEOUT)
    if is_writer:
        store.post("report/begun")
    if outlet and (crashed or store.read("report/begun")):
        _write_once(store, outlet)
    is_last = store.count("left", 1) >= store.size
    may_fail = crashed or is_last or not dist.is_torchelastic_launched()
    return may_fail and bool(findings or posted_findings(store))


def _write_once(store: JobStore, outlet: Outlet) -> None:
    """Write the report, unless it is up to date. One that is late with a new finding writes it again."""
    findings = posted_findings(store)
    edition = f"report/{len(findings)}"
    if store.rank != 0:
        store.read(f"{edition}/written", 0.5)
    if not store.claim(edition):
        store.read(f"{edition}/written", REPORT_TIMEOUT)
        return
    outlet.write(findings)
    store.post(f"{edition}/written")
    if len(posted_findings(store)) > len(findings):  # that edition may have been out before this one
        outlet.write(posted_findings(store))


def _writes_unadvised(findings: Sequence[Finding], ending: BaseException | None, outlet: Outlet) -> bool:
    """For a process that is alone, or whose store has gone with the process group."""
    rank = own_rank()
    if rank is None:
        return True
    if rank == 0:
        return bool(findings) or (outlet.is_untouched() and not is_lost_connection(ending))
    known_to_all = isinstance(ending, NonFiniteError) and ending.was_printed
    return bool(findings) and not known_to_all
