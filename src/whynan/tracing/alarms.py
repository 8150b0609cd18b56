"""A symptom, with the flows that led to it: what the tracer hands to its owner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from whynan.graph.sites import Site
from whynan.results.finding import SymptomKind
from whynan.tracing.origins import Flow


@dataclass(frozen=True)
class Overwrite:
    """Autograd's in-place error. Either site is None where it was not seen."""

    saved_by: Site | None
    written_by: Site | None
    subject: str
    refused_at: Site


@dataclass(frozen=True)
class Alarm:
    kind: SymptomKind
    text: str
    site: Site
    flows: tuple[Flow, ...] = ()
    stops: bool = True
    """False where the program may be handling the value itself."""
    overwrite: Overwrite | None = None
    roots: Sequence[Any] = ()
    """What was given to `backward`, for a bad loss or gradient."""
