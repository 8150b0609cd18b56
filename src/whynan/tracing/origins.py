"""Where bad values begin, and the paths that they take from there."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from whynan.frames import Position
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site
from whynan.results.finding import BadValue, Finding, Phase, Samples, Subject
from whynan.tracing.elements import BadElements


class OriginKind(enum.Enum):
    COMPUTED = "an op made it from finite values, or made a NaN from a mask"
    MASK = "an infinity written on purpose"
    MISSING = "a NaN written on purpose"
    OUTSIDE = "it came in from NumPy, a file or a Python number"
    UNWRITTEN = "memory from torch.empty"
    RECEIVED = "a collective wrote it"
    UNSEEN = "it was there when an op first read the tensor"


class Exported(Protocol):
    """What another process sent in place of an origin's site and evidence. The tracer only carries it."""

    @property
    def finding(self) -> Finding: ...


@dataclass(eq=False)
class Origin:
    """The call or the input at which some bad elements first appeared.

    Most are harmless, and never reported.
    """

    kind: OriginKind
    site: Site
    value: BadValue
    phase: Phase = "forward"
    subject: Subject | None = None
    """The tensor that it was found in, or that an optimizer was updating, where that is known."""
    held_in: Subject | None = None
    """For a value that was loaded or never written, what held it when an op first computed with it."""
    entry: str = ""
    """The expression for that value in a dict, such as a loaded checkpoint, if the program still had one."""
    callers: tuple[Position, ...] = ()
    """The user's frames outside that of `site`."""
    masks: tuple[Flow, ...] = ()
    """The deliberate infinities that this NaN was made from."""
    absorbers: list[Site] = field(default_factory=list)
    """Forward ops that read the bad value and gave a finite result."""
    evidence: Evidence | None = None
    """The operands, for a COMPUTED origin."""
    elements: BadElements | None = None
    """Which elements were bad, where there is no evidence or it has been cut down."""
    exported: Exported | None = None
    """Set if the origin is in a DataLoader's worker."""
    visits: dict[tuple[object, ...], tuple[int, int]] = field(default_factory=dict)
    """For each expression that the value went through, by its site's key: how often, and the last clock."""
    may_be_mask: bool = False
    """Whether its infinities may be meant, though no constant was seen: the logarithm of 0 and 1 is a mask.

    It is blamed like any other origin if it does harm, but merely showing its infinities is no symptom.
    """
    possibly_from: Site | None = None
    """For a value from outside, where one like it had left torch, if nothing else connects the two.

    For one that a kernel wrote unseen, where the latest bad value that the kernel could have read was made.
    """
    allocated_at: Site | None = None
    """For a value that a kernel wrote unseen, where its memory was allocated."""
    checksum: Tensor | None = None
    """For UNWRITTEN memory, what it held when it was allocated."""
    is_defined_nan: bool = False
    """Whether a torch function wrote a NaN constant as its answer.

    Its evidence is that function's first op.
    """
    is_handled: bool = False
    """Whether a GradScaler has skipped its step, or a reduction such as `nanmean` has left it out."""
    is_ignored: bool = False
    """Whether it was made inside `whynan.ignore`. It then counts only in a later loss or gradient."""

    @property
    def is_low_priority(self) -> bool:
        """Whether it is to be blamed only for elements that have no other origin."""
        return self.kind in (OriginKind.MASK, OriginKind.RECEIVED)

    @property
    def key(self) -> tuple[object, ...]:
        """A key that is equal for origins that one report would cover, such as each turn of a loop makes."""
        where = self.exported.finding.key if self.exported else self.site.key
        return (where, self.kind, self.value == BadValue.NAN, self.subject)


class Flow(NamedTuple):
    """The path of an origin's bad values up to one tensor, as a linked list that ends at the latest op.

    Each expression stands in it once, so a loop does not lengthen it.
    """

    origin: Origin
    site: Site
    value: BadValue
    phase: Phase
    previous: Flow | None = None
    length: int = 0
    saw_arithmetic: bool = False
    """Whether arithmetic made or read it. Otherwise it has only been moved."""
    shrank: bool = False
    """Whether this op's result was smaller than the operand that held the value."""
    samples: Samples | None = None
    """The rows that held it when a DataLoader delivered it."""

    @classmethod
    def start(cls, origin: Origin) -> Flow:
        is_computed = origin.kind is OriginKind.COMPUTED
        return cls(origin, origin.site, origin.value, origin.phase, saw_arithmetic=is_computed)

    def through(
        self, site: Site, value: BadValue, phase: Phase, is_arithmetic: bool, shrank: bool = False
    ) -> Flow:
        """Return this flow extended by one op, unless it has been through the same expression already."""
        key, clock, arithmetic = site.key, site.home.clock, self.saw_arithmetic or is_arithmetic
        count, last = self.origin.visits.get(key, (0, None))
        self.origin.visits[key] = (count + (clock != last), clock)
        hop: Flow | None = self if count else None
        while hop is not None:
            if hop.site.op is site.op and hop.value == value and hop.site.key == key:
                return self._replace(saw_arithmetic=arithmetic)
            hop = hop.previous
        return Flow(self.origin, site, value, phase, self, self.length + 1, arithmetic, shrank, self.samples)

    def hops(self) -> list[Flow]:
        """Return the path as a list, from the origin to here."""
        hops = [self]
        while hops[-1].previous is not None:
            hops.append(hops[-1].previous)
        return hops[::-1]

    @property
    def is_computed(self) -> bool:
        """Whether it is a result of arithmetic, as opposed to a mask, missing data or a handled value."""
        may_be_mask = self.origin.may_be_mask and self.value == self.origin.value
        is_mask = self.origin.kind is OriginKind.MASK or may_be_mask
        return self.saw_arithmetic and not is_mask and not (self.origin.is_handled or self.origin.is_ignored)
