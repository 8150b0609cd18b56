"""Making one list out of the findings of several ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import get_args

from whynan.results.finding import Finding, Phase, distinct

MAX_NAMED = 8
_PHASES = (*get_args(Phase), None)


def merge(by_rank: Mapping[int, Sequence[Finding]], *, count_makers: bool = True) -> list[Finding]:
    """The distinct origins of one symptom, earliest first, each as told by the lowest rank that made it.

    A rank that only received the value has less to say, and is heard only if no other knows more.
    """
    told = [(rank, findings) for rank, findings in sorted(by_rank.items()) if findings]
    told.sort(key=lambda entry: (*_earliness(entry[1][0]), entry[1][0].rank != entry[0]))
    confessed = {rank for rank, findings in told if any(each.rank == rank for each in findings)}
    every = [
        each
        for rank, findings in told
        for each in findings
        if each.origin or each.rank == rank or each.rank not in confessed
    ]
    best = min(map(_ignorance, every), default=0)
    merged = []
    for finding in distinct(each for each in every if _ignorance(each) == best):
        makers = sorted({each.rank for each in every if each.key == finding.key and each.rank is not None})
        if count_makers and len(makers) > 1:
            finding = finding.noted(f"The same happened on {listing(makers)}.")
        merged.append(finding)
    return merged


def listing(ranks: Sequence[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2 and 3"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    named = [
        *map(str, ranks[:MAX_NAMED]),
        *([f"{len(ranks) - MAX_NAMED:,} more"] if ranks[MAX_NAMED:] else []),
    ]
    return f"ranks {', '.join(named[:-1])} and {named[-1]}"


def _ignorance(finding: Finding) -> int:
    if finding.origin is not None or finding.cause is not None:
        return 0
    if finding.rank is not None:  # it names a tensor that was already bad there
        return 1
    return 2 if finding.related else 3  # it saw the value arrive, or saw nothing


def _earliness(finding: Finding) -> tuple[float, ...]:
    return (
        _ignorance(finding),
        math.inf if finding.step is None else finding.step,
        _PHASES.index(finding.phase),
    )
