"""Where bad values begin, and the path that they take."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.results.finding import BadValue, Finding, Phase, Samples


class OriginKind(enum.Enum):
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
class Origin:
    """The birth of some bad elements. Most origins are harmless and die unreported."""

    kind: OriginKind
    site: Site
    value: BadValue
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
    is_handled: bool = False
    """A GradScaler has dealt with it, or a reduction that skips NaN."""

    @property
    def is_low_priority(self) -> bool:
        """Whether any other origin of the same element explains it better."""
        return self.kind in (OriginKind.MASK, OriginKind.RECEIVED)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for origins that one report would cover, such as the passes of a loop."""
        where = self.account.key if self.account and self.site.home.code is None else self.site.key
        return (where, self.kind, self.value == BadValue.NAN, self.subject)


class Flow(NamedTuple):
    """An origin's path up to one tensor. Each expression stands in it once, so loops do not lengthen it."""

    origin: Origin
    site: Site
    value: BadValue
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
    def start(cls, origin: Origin) -> Flow:
        return cls(origin, origin.site, origin.value, origin.phase, worked=origin.kind is OriginKind.COMPUTED)

    def through(self, site: Site, value: BadValue, phase: Phase, works: bool, shrank: bool = False) -> Flow:
        key, clock, worked = site.key, site.home.clock, self.worked or works
        count, last = self.origin.passes.get(key, (0, None))
        self.origin.passes[key] = (count + (clock != last), clock)
        hop: Flow | None = self if count else None
        while hop is not None:
            if hop.site.op is site.op and hop.value == value and hop.site.key == key:
                return self._replace(worked=worked)
            hop = hop.previous
        return Flow(self.origin, site, value, phase, self, self.length + 1, worked, shrank, self.samples)

    def hops(self) -> list[Flow]:
        """The path from the origin to here."""
        hops = [self]
        while hops[-1].previous is not None:
            hops.append(hops[-1].previous)
        return hops[::-1]

    @property
    def is_computed(self) -> bool:
        """Whether showing it to the user's program is a symptom."""
        is_mask = self.origin.kind is OriginKind.MASK or (
            self.origin.is_log_of_mask and self.value == BadValue.NEG_INF
        )
        return self.worked and not is_mask and not self.origin.is_handled
