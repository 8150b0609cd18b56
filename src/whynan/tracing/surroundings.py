"""What the tracer knows beyond one origin's own evidence, for the diagnosis of that origin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.tracing.labels import LabelStore
from whynan.tracing.names import TensorNames
from whynan.tracing.samples import DeliveredBatches


class Surroundings(NamedTuple):
    recent: Sequence[Call]
    """The calls on the tape, oldest first."""
    labels: LabelStore
    names: TensorNames
    batches: DeliveredBatches
    lookups: Sequence[tuple[Site, Tensor]]
    """The sites and the indices of embeddings that ran before `recent`."""

    def reaching_further(self, evidence: Evidence) -> Evidence:
        """Return the evidence with all the earlier calls that are still on the tape as its ancestors."""
        earlier = (call for call in self.recent if call.site.clock < evidence.call.site.clock)
        by_clock = {call.site.clock: call for call in (*earlier, *evidence.ancestors)}
        return replace(evidence, ancestors=[by_clock[clock] for clock in sorted(by_clock)])
