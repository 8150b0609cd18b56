"""A symptom that the tracer saw, with the flows that led to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from whynan.graph.calls import Call
from whynan.graph.sites import Site, place_of
from whynan.results.finding import Symptom
from whynan.tracing.labels import distinct_flows
from whynan.tracing.origins import Flow, OriginKind


@dataclass(frozen=True)
class Overwrite:
    """Autograd's in-place error. A site is None where it was not seen."""

    refused_at: Site
    saved_by: Site | None = None
    written_by: Site | None = None
    name: str = ""


class UpdatedWeight(NamedTuple):
    """A weight that is bad, or whose optimizer state is, after an update."""

    optimizer: Optimizer
    weight: Tensor
    name: str


@dataclass(frozen=True)
class TracedSymptom:
    seen: Symptom
    site: Site
    flows: Sequence[Flow] = ()
    is_fatal: bool = True
    """False where the program may be handling the value itself, so the run goes on."""
    overwrite: Overwrite | None = None
    roots: Sequence[Any] = ()
    """What was given to `backward`, for a bad loss or gradient."""
    accumulates: bool = False
    """Whether that was `backward`, and not `autograd.grad`."""
    with_grad: bool = False
    """For a read or a test, whether autograd was recording."""
    is_at_update: bool = False
    """Whether an optimizer is about to apply the gradient."""
    updated: UpdatedWeight | None = None
    factorization: Call | None = None
    """A call that failed on a finite matrix. Its exception stays the program's own."""
    python_overflow: OverflowError | None = None
    """An error that no bad value provoked. It is a symptom only if the history ties it to the loss."""

    @property
    def symptom(self) -> Symptom:
        # An update has been counted by the time that its result is checked.
        step = self.site.step - (self.updated is not None)
        is_later = bool(self.flows) and self.flows[0].origin.site.step < step
        return replace(self.seen, place=place_of(self.site), step=step if is_later else None)


def to_blame(flows: Iterable[Flow]) -> list[Flow]:
    """Return the flows to report, earliest first. One of low priority counts only if there is no other."""
    flows = distinct_flows(flows)
    # A second tensor that was bad from the start tells nothing new.
    unseen = [flow for flow in flows if flow.origin.kind is OriginKind.UNSEEN]
    real = [flow for flow in flows if not flow.origin.is_low_priority and flow not in unseen[1:]]
    return real or [flow for flow in flows if flow.origin.kind is OriginKind.RECEIVED][:1] or flows[:1]
