"""A finding: one origin of one symptom, with everything a report says about it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from whynan.results import codec

Cause = Literal[
    "bad-input",
    "uninitialized",
    "domain",
    "divide-by-zero",
    "overflow",
    "singular-gradient",
    "masked-branch",
    "empty-reduction",
    "infinite-constant",
    "infeasible",
    "divergence",
    "inplace",
]
Phase = Literal["data", "forward", "backward", "optimizer"]
Role = Literal[
    "made-the-operand", "hid-it", "wrote-the-mask", "saved-it", "entered", "read-it", "never-reset"
]
SymptomKind = Literal[
    "loss", "gradient", "parameter", "buffer", "exception", "check", "scale", "escape", "decision", "test"
]


class BadValue(enum.StrEnum):
    """The three non-finite values, spelled as reports spell them."""

    NAN = "NaN"
    INF = "inf"
    NEG_INF = "-inf"

    @classmethod
    def of(cls, highest: float) -> BadValue:
        """Classify values that are not all finite, given their maximum."""
        return cls.NAN if math.isnan(highest) else cls.INF if highest == math.inf else cls.NEG_INF


@dataclass(frozen=True, kw_only=True)
class Place:
    """A span of source. Lines count from 1; columns count characters from 0, the end excluded."""

    file: str
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None
    function: str = ""
    source: str = ""
    """The whole of lines `line` to `end_line`, so that a saved report needs no files."""

    def span(self) -> dict[str, Any]:
        """This place's fields, as keywords for a subclass."""
        return {name: getattr(self, name) for name in Place.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class OriginPlace(Place):
    """The operation that made the first bad value, on the innermost line of the user's code."""

    op: str
    module: str | None = None
    """The path within the outermost module, whose own path is empty. None outside any module."""
    library: Place | None = None


@dataclass(frozen=True, kw_only=True)
class Related(Place):
    """Another line that has a part in the failure. Precursors come nearest to the origin first."""

    role: Role
    text: str = ""
    mechanism: str | None = None
    """For a precursor: underflow, saturation, rounding, cancellation, absorption, clamp, growth..."""


@dataclass(frozen=True, kw_only=True)
class Hop(Place):
    """A line that the bad value passed on its way to the symptom."""

    op: str
    phase: Phase
    value: str
    repeats: int = 1


@dataclass(frozen=True)
class Operand:
    name: str
    value: str


@dataclass(frozen=True, kw_only=True)
class Elements:
    """The bad elements of the origin's result, and the operands at the first of them."""

    count: int
    shape: tuple[int, ...]
    dtype: str
    index: tuple[int, ...]
    result: str
    operands: tuple[Operand, ...] = ()
    grid: tuple[str, ...] = ()
    """A coarse map, first dimension down and the rest across: '#' for a cell with a bad element."""


@dataclass(frozen=True)
class Samples:
    """The first few guilty rows of the batch, and their data set indices where a DataLoader made it."""

    count: int
    rows: tuple[int, ...]
    indices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Symptom:
    """Where the bad value came to matter. `text` is a clause: "the loss is NaN"."""

    kind: SymptomKind
    text: str
    place: Place | None = None


@dataclass(frozen=True, kw_only=True)
class Edit:
    """A replacement for the whole lines `line` to `end_line`, which read `before`."""

    file: str
    line: int
    end_line: int
    text: str
    before: str = ""


@dataclass(frozen=True)
class Fix:
    """Advice, with edits to the user's source where one passed its trial."""

    text: str
    edits: tuple[Edit, ...] = ()
    trial: str = ""
    """Exactly what was tried."""
    caveat: str = ""
    """Where the edit changes the mathematics."""
    alternatives: tuple[Fix, ...] = ()
    lr_divisor: float | None = None
    """By how much the edits divide the learning rate, if that is what they do."""


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The growth that an overflow ended."""

    onset: int
    layer: str | None
    rate: float
    """The factor by which the leading magnitude grew per step."""
    lr_divisor: float = 10.0
    """A power of ten by which to divide the learning rate, if that is what is changed."""
    lr_is_suspect: bool = False
    """Whether the advice is to lower the optimizer's learning rate, alone or as one of several options."""
    evidence: tuple[str, ...] = ()
    ruled_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layer:
    """One module of the tree around the origin."""

    path: str
    kind: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Why a value went NaN or Inf. Where whynan does not know, `origin` and `cause` are None."""

    headline: str
    cause: Cause | None = None
    phase: Phase | None = None
    order: int = 1
    step: int | None = None
    rank: int | None = None
    origin: OriginPlace | None = None
    symptom: Symptom | None = None
    elements: Elements | None = None
    samples: Samples | None = None
    explanation: str = ""
    float64_avoids: bool | None = None
    related: tuple[Related, ...] = ()
    spread: tuple[Hop, ...] = ()
    divergence: Divergence | None = None
    fix: Fix | None = None
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()
    capsule: str | None = None
    """The folder where its reproduction was saved."""

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for findings that tell of the same fault, at whatever step."""
        if self.divergence is not None:  # it overflows at one line after another
            return (self.cause, self.divergence.onset)
        if self.origin is None:
            return (self.headline,)
        return (self.origin.file, self.origin.line, self.origin.column, self.origin.op, self.origin.library)

    def noted(self, note: str) -> Finding:
        """A copy with one more note."""
        return replace(self, notes=(*self.notes, note))

    def to_dict(self) -> dict[str, Any]:
        """This finding as an entry of the JSON report."""
        entry: dict[str, Any] = codec.encode(self)
        return entry

    def __str__(self) -> str:
        from whynan.reports.terminal import render

        return render(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from whynan.reports.jupyter import bundle

        return bundle([self])


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first finding of each origin."""
    firsts: dict[object, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.key, finding)
    return list(firsts.values())
