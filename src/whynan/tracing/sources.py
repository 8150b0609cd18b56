"""Where bad values begin, and the path that they take."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from whynan.results.finding import Finding, Phase, Samples
from whynan.tracing.evidence import Evidence
from whynan.tracing.sites import Site


class Kind(enum.Enum):
    COMPUTED = "an op made it from finite values, or made a NaN from a mask"
    MASK = "an infinity written on purpose"
    MISSING = "a NaN written on purpose"
    OUTSIDE = "it came in from NumPy, a file or a Python number"
    UNWRITTEN = "memory from torch.empty"
    RECEIVED = "a collective wrote it"
    UNSEEN = "it was there when an op first read the tensor"


class Batch(NamedTuple):
    size: int
    indices: tuple[str, ...] = ()


@dataclass(eq=False)
class Source:
    """The birth of some bad elements. Most sources are harmless and die unreported."""

    kind: Kind
    site: Site
    value: str
    phase: Phase = "forward"
    subject: str = ""
    """The name of the tensor that it was found in or written to, if it has one."""
    batch: Batch | None = None
    masks: tuple[Flow, ...] = ()
    """The deliberate infinities that this NaN was made from."""
    absorbers: list[Site] = field(default_factory=list)
    """Forward ops that read the bad value and gave a finite result."""
    evidence: Evidence | None = None
    account: Finding | None = None
    """The diagnosis so far, made before the evidence is let go or leaves the process."""
    passes: dict[tuple[object, ...], tuple[int, int]] = field(default_factory=dict)
    """For each expression that it went through: how often, and the clock of the last time."""
    keepsake: object = None
    """Whatever else the tracer's owner made of the evidence before it went."""
    is_log_of_mask: bool = False
    """Whether it is the logarithm of nothing but 0 and 1, which is one way to write a mask."""
    excused: bool = False
    """A GradScaler has dealt with it, or a reduction that skips NaN."""

    @property
    def is_decoy(self) -> bool:
        """Whether any other source of the same element explains it better."""
        return self.kind in (Kind.MASK, Kind.RECEIVED)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for sources that one report would cover, such as the passes of a loop."""
        where = self.account.key if self.account and self.site.home.code is None else self.site.key
        return (where, self.kind, self.value == "NaN", self.subject)


class Flow(NamedTuple):
    """A source's path up to one tensor. Each expression stands in it once, so loops do not lengthen it."""

    source: Source
    site: Site
    value: str
    phase: Phase
    previous: Flow | None = None
    length: int = 0
    worked: bool = False
    """Whether arithmetic made or touched it, as opposed to moving it."""
    shrank: bool = False
    """Whether this op's result was smaller than the operand that held the value."""
    samples: Samples | None = None
    """The rows that held it when a DataLoader delivered it."""

    @classmethod
    def start(cls, source: Source) -> Flow:
        return cls(source, source.site, source.value, source.phase, worked=source.kind is Kind.COMPUTED)

    def through(self, site: Site, value: str, phase: Phase, works: bool, shrank: bool = False) -> Flow:
        key, clock, worked = site.key, site.home.clock, self.worked or works
        count, last = self.source.passes.get(key, (0, None))
        self.source.passes[key] = (count + (clock != last), clock)
        hop: Flow | None = self if count else None
        while hop is not None:
            if hop.site.op is site.op and hop.value == value and hop.site.key == key:
                return self._replace(worked=worked)
            hop = hop.previous
        return Flow(self.source, site, value, phase, self, self.length + 1, worked, shrank, self.samples)

    def hops(self) -> list[Flow]:
        """The path from the source to here."""
        hops = [self]
        while hops[-1].previous is not None:
            hops.append(hops[-1].previous)
        return hops[::-1]

    @property
    def is_computed(self) -> bool:
        """Whether showing it to the user's program is a symptom."""
        is_mask = self.source.kind is Kind.MASK or (self.source.is_log_of_mask and self.value == "-inf")
        return self.worked and not is_mask and not self.source.excused
