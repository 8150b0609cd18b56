"""Finding out whether a training step is tied to other ranks' steps, and whether those are watched too."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from whynan.distributed.board import Unreachable, current_board, wait_until
from whynan.torch_internals.process_groups import all_groups, is_joining, operations_issued, wrappers_around

ROLL_CALL = 60.0
"""Seconds for which a rank waits, once, to learn whether the others are watched."""


def is_in_a_job() -> bool:
    is_ready = dist.is_available() and dist.is_initialized()
    return is_ready and dist.get_world_size() > 1 and dist.get_backend() != "fake"


class Coupling:
    """A model is tied by its wrapper or its mesh. Any other step is tied if it issues a collective."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        wrappers: list[Any] = wrappers_around(parameters)
        meshes = (mesh for each in parameters if (mesh := getattr(each, "device_mesh", None)))
        self._wrappers = list(map(weakref.ref, wrappers))
        self._span: int = max(
            [1, *(each.process_group.size() for each in wrappers), *(m.size() for m in meshes)]
        )
        self._issued: dict[str, int] = {}
        self._all_present: bool | None = None

    def begin_step(self) -> None:
        self._issued = {group.group_name: operations_issued(group) for group in all_groups()}

    def span(self) -> int:
        """How many ranks the step is tied to so far, this one included."""
        return self._span if self._span == dist.get_world_size() else max(self._span, self.reach())

    def reach(self) -> int:
        """The size of the largest group in which the step has issued a collective so far."""
        used = (g for g in all_groups() if operations_issued(g) != self._issued.get(g.group_name, 0))
        return max((group.size() for group in used), default=1)

    def obstacle(self) -> str | None:
        """Why the ranks of a tied step cannot vote on it. Every rank that asks gets the same answer."""
        if any(is_joining(wrapper()) for wrapper in self._wrappers):
            return "DDP runs under Join, so a rank that is out of data would not take part"
        if self.span() < dist.get_world_size():
            return "The model spans only some of the ranks"
        if self._all_present is None:
            self._all_present = _roll_call()
        return None if self._all_present else "Not every rank is watched"


def _roll_call() -> bool:
    """A vote that some rank does not join would be paired with that rank's next collective."""
    with contextlib.suppress(Unreachable):
        if board := current_board():
            key = f"roll call/{board.count(f'roll call/by {board.rank}', 1)}"
            board.count(key, 1)
            complete = wait_until(lambda: board.count(key) >= board.size, ROLL_CALL)
            return board.post(f"{key}/result", str(complete)) == "True"
    return False
