"""What a probe returns when it has found no failure."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from whynan.diagnosis.wording import number, op_phrase
from whynan.graph.sites import library_of, place_of
from whynan.probing.search import InputSearch
from whynan.probing.space import InputSpace
from whynan.repair.trial_text import counted
from whynan.reports.paths import short_path
from whynan.reports.terminal import labelled
from whynan.reports.text import plain
from whynan.results.finding import Place

MAX_SHOWN = 12
_STAGES = {
    "example": "the example",
    "corners": "corner cases",
    "random": "random inputs",
    "descent": "descents",
}


@dataclass(frozen=True)
class Approach:
    """The nearest that one risky op came to failing."""

    op: str
    place: Place | None
    distance: float
    """It is 0 where the op fails. `text` says what it measures."""
    text: str


@dataclass(frozen=True, repr=False)
class ProbeResult:
    """What was tried. It is no proof that the function cannot fail."""

    name: str
    calls: int
    refused: int
    """How many of the calls raised an exception that no NaN or Inf provoked."""
    nearest: tuple[Approach, ...]
    tried: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        nearest = [f"{_locate(each.place)}{each.op}: {each.text}" for each in self.nearest[:MAX_SHOWN]]
        nearest += [f"and {len(self.nearest) - MAX_SHOWN} more"] if len(self.nearest) > MAX_SHOWN else []
        heading = (
            f"whynan: found no NaN or Inf in {counted(self.calls, 'call')} of {self.name}. That is no proof."
        )
        blocks = labelled("Tried", self.tried), labelled("Nearest", *nearest), labelled("Note", *self.notes)
        return "\n".join([heading, plain(line for block in blocks for line in block)])


def _locate(place: Place | None) -> str:
    return f"{short_path(place.file)}:{place.line}, " if place else ""


def result_of(search: InputSearch, notes: list[str]) -> ProbeResult:
    nearest = [
        Approach(
            op_phrase(spot.site),
            library_of(spot.site) or place_of(spot.site),
            risk.nearest,
            risk.hazard.words(risk.nearest) + ("" if risk.nearest else ", with no harm"),
        )
        for (spot, kind), risk in search.risks.items()
        if risk.matters and kind != "branch"
    ]
    stages = [f"{count:,} on {_STAGES[stage]}" for stage, count in search.calls.items() if stage != "example"]
    tried = f"The example{', and calls: ' if stages else ''}{', '.join(stages)}. {ranges_text(search.probed.space)}"
    for kind, (count, message) in search.refusals.items():
        first = textwrap.shorten(message[:400], 90, placeholder=" ...")
        notes.append(f'{counted(count, "call")} raised {kind.__name__}, which is no finding: "{first}"')
    if search.unconfirmed:
        notes.append(f"{counted(search.unconfirmed, 'call')} failed, but did not when made again plainly.")
    if search.ran_out_of_time:
        notes.append(
            "The time ran out before the search was done. Give more `seconds`, or a smaller example."
        )
    refused = sum(count for count, _ in search.refusals.values())
    calls = search.calls.total()
    return ProbeResult(search.probed.name, calls, refused, tuple(nearest), tried.strip(), tuple(notes))


def ranges_text(space: InputSpace) -> str:
    """Say what was searched and what was not."""
    spans = ", ".join(
        f"`{each.name}` from {number(each.low)} to {number(each.high)}" for each in space.searched
    )
    lead = (
        "Ranges"
        if space.has_ranges
        else "No ranges were given, so each input kept to the span of its example"
    )
    fixed = ", ".join(f"`{name}`" for name in space.unsearched())
    return " ".join(
        [*([f"{lead}: {spans}."] if spans else []), *([f"Not searched: {fixed}."] if fixed else [])]
    )
