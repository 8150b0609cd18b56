"""Agreeing with the other processes that train the same model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from whynan.distributed.board import pack, unpack
from whynan.distributed.coupling import Coupling, is_in_a_job
from whynan.distributed.merging import listing, merge
from whynan.distributed.stopping import Speak, Stop
from whynan.distributed.telling import say_once
from whynan.errors import NonFiniteError
from whynan.results.finding import Finding, Symptom
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.process_groups import device_for_collectives
from whynan.watching.parts import Parts

_TELLING_FIRST = ("scale", "loss", "buffer", "parameter", "gradient")
"""A bad gradient reaches every rank, so it says least about where it came from."""


class Peers:
    """The ranks whose steps are tied to this one's. With none, every method answers at once.

    All of them call `agree`, `any` and `choose` at the same points of a step, so each is a collective.
    """

    def __init__(self) -> None:
        self.speaks = True
        """Whether it falls to this process to tell of the latest failure."""
        self.obstacle: str | None = None
        """Why the step is tied to other ranks and yet cannot be replayed or skipped with them."""
        self._coupling: Coupling | None = None
        self._stop: Stop | None = None
        self._device = torch.device("cpu")

    def begin_step(self, parts: Parts) -> None:
        if not is_in_a_job():
            self._coupling = None
            return
        if self._coupling is None:
            self._coupling, self._stop = Coupling(parts.parameters()), Stop()
            self._device = device_for_collectives(parts.accelerators)
        self._coupling.begin_step()
        if self._stop and not self.alone:
            self._stop.enrol()

    @property
    def alone(self) -> bool:
        """Whether a replay may be cut short, since no other process waits for its collectives."""
        return self._coupling is None or not is_in_a_job() or self._coupling.span() == 1

    @property
    def has_communicated(self) -> bool:
        """Whether the step has issued a collective, which a replay would issue again."""
        return self._coupling is not None and is_in_a_job() and self._coupling.reach() > 1

    def agree(self, symptom: Symptom | None) -> Symptom | None:
        """The symptom that all act on, given this process's own. A healthy step costs one all-reduce."""
        self.speaks = True
        if not self._can_vote():
            return symptom
        if not self.any(symptom is not None):
            return None
        speaker, kind, text = self._gather(symptom and (symptom.kind, symptom.text), _most_telling)
        self.speaks = speaker == dist.get_rank()
        return Symptom(kind, text)

    def any(self, holds: bool) -> bool:
        """Whether something holds in any process."""
        if not self._can_vote():
            return holds
        with untraced():
            flag = torch.full((1,), holds, dtype=torch.int32, device=self._device)
            dist.all_reduce(flag, dist.ReduceOp.MAX)
            return bool(flag)

    def choose(self, findings: list[Finding]) -> list[Finding]:
        """The findings that all report, given this process's own. At least one process has some."""
        if not self._can_vote():
            return findings
        return unpack(self._gather(pack(findings), _merged))

    def error(self, findings: list[Finding], speak: Speak) -> NonFiniteError:
        """What to raise. Of tied ranks one will `speak`, and any that wait in a collective are freed."""
        agreed = None if self.alone or self._stop is None else self._stop.agree(findings, speak)
        return agreed or NonFiniteError(*findings)

    def stopped_elsewhere(self, error: BaseException | None) -> NonFiniteError | None:
        return self._stop.behind(error) if self._stop else None

    def _can_vote(self) -> bool:
        obstacle = None if self._coupling is None or self.alone else self._coupling.obstacle()
        if obstacle and obstacle != self.obstacle:
            say_once(f"{obstacle}. A step that fails will stop the run, without a replay or a skip.")
        self.obstacle = obstacle
        return not (obstacle or self.alone)

    @staticmethod
    def _gather(own: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """What rank 0 makes of every rank's `own`."""
        every = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        with untraced():
            dist.gather_object(own, every, dst=0)
            outcome = [combine(every) if every else None]
            dist.broadcast_object_list(outcome, src=0)
        return outcome[0]


def _merged(packed: list[str]) -> str:
    return pack(merge(dict(enumerate(map(unpack, packed)))))


def _most_telling(symptoms: list[tuple[str, str] | None]) -> tuple[int, str, str]:
    """The rank, kind and text of the symptom that says most about where the failure began."""
    seen = [(rank, symptom) for rank, symptom in enumerate(symptoms) if symptom]
    rank, (kind, text) = min(seen, key=lambda entry: _TELLING_FIRST.index(entry[1][0]))
    alike = [other for other, symptom in seen if symptom == (kind, text)]
    return rank, kind, f"on {'every rank' if len(alike) == len(symptoms) else listing(alike)} {text}"
