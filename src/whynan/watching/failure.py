"""A failed step: what the check saw, and what it takes to run the step again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.errors import NonFiniteError
from whynan.results.finding import Symptom
from whynan.torch_internals.autograd import OVERWRITE_MESSAGE
from whynan.tracing.exceptions import ABOUT_VALUES
from whynan.watching.snapshot import RandomState


def hints_at_a_fault(error: BaseException | None) -> bool:
    """Whether its message is of a kind that the tracer may be able to explain."""
    text = "" if isinstance(error, NonFiniteError) else str(error)
    return OVERWRITE_MESSAGE in text or bool(ABOUT_VALUES.search(text))


@dataclass(frozen=True)
class Pass:
    """One run of the loop body or of the guarded function. With accumulation a step has several."""

    batch: Any
    random: RandomState
    indices: list[Any] | None
    """Into the dataset, where a DataLoader made the batch."""


@dataclass(kw_only=True)
class Failure:
    symptom: Symptom
    step: int
    """Optimizer steps finished before the first of `passes`."""
    passes: list[Pass]
    """Those since the last check that passed."""
    optimizer: Optimizer | None = None
    """The one whose update was vetoed. None where the step never got as far as an update."""
    scaler: GradScaler | None = None
    error: Exception | None = None
    spoiled: list[str] = field(default_factory=list)
    """The weights that were finite when watching began and are not now."""
    past_repair: bool = False
    """Whether any process has such weights, so that neither a replay nor a skip can help."""
    updated: bool = False
    """Whether an update went ahead earlier in the step."""
    own_updates: int = 0
    """How many updates `optimizer` itself had made in the last pass, as in PPO's loop over minibatches."""
    is_solitary: bool = False
    """Whether other ranks share the step and are not acting on this failure, so that it cannot be skipped."""
    obstacle: str | None = None
    """What rules a replay out."""

    @property
    def is_overwrite(self) -> bool:
        """Whether autograd found a tensor that it had saved changed."""
        return OVERWRITE_MESSAGE in str(self.error)

    @property
    def can_be_skipped(self) -> bool:
        return not (self.past_repair or self.is_solitary) and self.symptom.kind != "scale"
