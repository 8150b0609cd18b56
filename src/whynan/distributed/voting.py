"""The collectives of a watched job, and making sure beforehand that every rank will join them.

A collective that one rank does not join is paired with that rank's next, which wrecks the job.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from whynan.distributed.stopping import STRAGGLERS
from whynan.distributed.store import JobStore, Unreachable, job_store, wait_until
from whynan.torch_internals.dispatch import untraced

ROLL_CALL = 60.0
"""Seconds for which a rank waits, once for each optimizer, to learn whether the others watch it too."""

_roll_calls = itertools.count()
_votes_held = 0
"""The same on every rank, so it names the next vote."""


def on_any_rank(holds: bool, device: torch.device) -> bool:
    """A vote: one all-reduce of four bytes."""
    global _votes_held
    _votes_held += 1
    with untraced():
        flag = torch.full((1,), holds, dtype=torch.int32, device=device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)


def combined(own: Any, combine: Callable[[list[Any]], Any]) -> Any:
    """What rank 0 makes of every rank's `own`."""
    every = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with untraced():
        dist.gather_object(own, every, dst=0)
        outcome = [combine(every) if every else None]
        dist.broadcast_object_list(outcome, src=0)
    return outcome[0]


def all_answer_roll_call() -> bool:
    return _all_come(f"roll call/{next(_roll_calls)}", ROLL_CALL)


def ask_for_vote() -> None:
    """Let it be known that this rank has a symptom, and is on its way to the next vote."""
    with contextlib.suppress(Unreachable):
        if store := job_store():
            _sign(store, f"vote/{_votes_held}")


def all_ask_for_vote() -> bool:
    """Ask for a vote where none is due. If every rank does, they must all hold it now."""
    return _all_come(f"vote/{_votes_held}", STRAGGLERS)


def _all_come(key: str, patience: float) -> bool:
    """The first rank to reach a verdict settles it, for those that come late too."""
    with contextlib.suppress(Unreachable):
        if store := job_store():
            verdict = f"{key}/verdict"
            _sign(store, key)
            wait_until(lambda: store.count(key) >= store.size or store.read(verdict), patience)
            return store.post(verdict, str(store.count(key) >= store.size)) == "True"
    return False


def _sign(store: JobStore, key: str) -> None:
    if store.claim(f"{key}/by {store.rank}"):
        store.count(key, 1)
