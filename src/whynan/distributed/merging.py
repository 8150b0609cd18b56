"""Merge the findings of several ranks into one list."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import get_args

from whynan.results.finding import Finding, Phase, distinct

MAX_NAMED = 8
_PHASES = (*get_args(Phase), None)


def merge(by_rank: Mapping[int, Sequence[Finding]], *, count_makers: bool = True) -> list[Finding]:
    """Return the distinct origins of one symptom, earliest first.

    Each comes from the lowest rank that made it. Only the most specific findings are kept, so one from a rank
    that merely received the value is dropped if another rank knows its origin. With `count_makers`, a fault
    that occurred on several ranks gets a note that lists them.
    """
    reports = [(rank, findings) for rank, findings in sorted(by_rank.items()) if findings]
    reports.sort(key=lambda entry: (*_sort_key(entry[1][0]), entry[1][0].rank != entry[0]))
    ranks_with_own_finding = {
        rank for rank, findings in reports if any(each.rank == rank for each in findings)
    }
    every = [
        each
        for rank, findings in reports
        for each in findings
        if each.origin or each.rank == rank or each.rank not in ranks_with_own_finding
    ]
    best = min(map(_vagueness, every), default=0)
    merged = []
    for finding in distinct(each for each in every if _vagueness(each) == best):
        makers = sorted({each.rank for each in every if each.key == finding.key and each.rank is not None})
        if count_makers and len(makers) > 1:
            finding = finding.noted(f"The same happened on {listing(makers)}.")
        merged.append(finding)
    return merged


def listing(ranks: Sequence[int]) -> str:
    """Return "rank 1" or "ranks 0, 2 and 3"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    named = [str(rank) for rank in ranks[:MAX_NAMED]]
    if len(ranks) > MAX_NAMED:
        named.append(f"{len(ranks) - MAX_NAMED:,} more")
    return f"ranks {', '.join(named[:-1])} and {named[-1]}"


def _vagueness(finding: Finding) -> int:
    """Return 0 for a finding with an origin or a cause, and up to 3 for those that say less."""
    if finding.origin is not None or finding.cause is not None:
        return 0
    if finding.rank is not None:  # it names a tensor that was already bad there
        return 1
    return 2 if finding.related else 3  # it saw the value arrive, or saw nothing


def _sort_key(finding: Finding) -> tuple[float, ...]:
    return (
        _vagueness(finding),
        math.inf if finding.step is None else finding.step,
        _PHASES.index(finding.phase),
    )
