"""Following an operand back through finite values, to the lines that set the failure up."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from whynan.diagnosis import points
from whynan.diagnosis.mechanisms import Mechanism, Step, mechanism_of
from whynan.diagnosis.points import Point
from whynan.diagnosis.wording import number, op_name
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site, library_of, place_of
from whynan.results.finding import Related
from whynan.values import CHECKED, storage_id

MAX_STEPS = 32
MAX_SHOWN = 3
_ORDINARY = math.log(20)
"""A factor closer to 1 than this does not explain an extreme product."""


@dataclass(frozen=True)
class Precursors:
    related: tuple[Related, ...] = ()
    lost_precision: bool = False
    unwritten: Site | None = None
    """Where the operand was allocated, if it turns out to be garbage."""


def steps_behind(evidence: Evidence, element: Point | None) -> Iterator[Step]:
    """The calls that made an element, nearest first, each time by way of the operand that decided it."""
    value = element.value if element else None
    for _ in range(MAX_STEPS):
        if element is None or value is None or (made := points.producer(evidence, element)) is None:
            return
        call, output, index = made
        if output.dtype not in CHECKED:
            is_integer = call.op.pointwise and not (output.is_floating_point() or output.dtype == torch.bool)
            operands = points.makers(evidence, call, index) if is_integer else []
            yield Step(call, output.dtype if is_integer else evidence.result.dtype, value, operands)
            return
        step = Step(call, output.dtype, value, points.makers(evidence, call, index))
        yield step
        element = _deciding(step)
        if element is not None and not call.only_moves:
            value = element.value


def _deciding(step: Step) -> Point | None:
    tensors = [operand for operand in step.operands if operand.tensor is not None]
    if len(tensors) <= 1:
        return next(iter(tensors), None)
    if step.kernel in ("add", "sub", "rsub", "maximum", "lerp"):
        return max(tensors, key=lambda operand: abs(operand.value or 0))
    extreme = max(tensors, key=lambda operand: operand.extremity)
    if extreme.extremity > _ORDINARY:
        return extreme
    if step.value == 1:  # a saturated factor, and not a mask of 0 and 1
        return next((o for o in tensors if o.tensor is not None and _has_fractions(o.tensor)), None)
    negative = [operand for operand in tensors if isinstance(operand.value, float) and operand.value < 0]
    return negative[0] if len(negative) == 1 and step.value.real < 0 else None


def _has_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.frac().any())


def find(evidence: Evidence, bad_operand: Point | None, origin: Site, at_an_edge: bool) -> Precursors:
    """`at_an_edge` says that the operand failed by its exact value, and not by being huge."""
    found: list[tuple[Step, Mechanism | None]] = []
    for step in steps_behind(evidence, bad_operand):
        matters = at_an_edge or abs(step.value) < 1e-3
        mechanism = mechanism_of(step) if matters else None
        found.append((step, mechanism))
        if mechanism and mechanism.is_root:
            break
    ends = [_deciding(found[-1][0])] if found else [bad_operand]
    garbage = [evidence.unwritten.get(storage_id(e.tensor)) for e in ends if e and e.tensor is not None]
    if growth := _growth([step for step, _ in found]):
        return Precursors((growth,))
    if not at_an_edge:  # a large value is explained by the op before it, not by a weight's history
        found = list(itertools.takewhile(lambda entry: op_name(entry[0].call.site) != "step", found))
    return Precursors(
        _worth_showing(found, origin),
        lost_precision=any(mechanism.is_precision for _, mechanism in found if mechanism),
        unwritten=next(iter(garbage), None),
    )


def _growth(steps: list[Step]) -> Related | None:
    """A value that has been multiplied up, pass after pass, by a loop."""
    for first in steps[:4]:
        passes = [abs(step.value) for step in steps if step.call.site.key == first.call.site.key]
        if (
            len(passes) >= 3
            and passes[-1] > 0
            and passes[0] > 1e3
            and passes == sorted(set(passes), reverse=True)
        ):
            rate = (passes[0] / passes[-1]) ** (1 / (len(passes) - 1))
            return _related(first, f"a loop: the value grew {number(rate)} times with each pass", "growth")
    return None


def _worth_showing(found: list[tuple[Step, Mechanism | None]], origin: Site) -> tuple[Related, ...]:
    """The root mechanism. Failing one: the nearest other line, and the line where a zero began."""
    here = place_of(origin)
    told = [
        _related(step, mechanism.text, mechanism.name)
        if mechanism
        else _related(step, f"{step.op} gave {number(step.value)}{step.given()}", None)
        for step, mechanism in found
        if mechanism or not ((step.call.op.moves and step.operands) or step.changes_nothing)
    ]
    steps = [related for related in told if related]
    elsewhere = [step for step in steps if not here or (step.file, step.line) != (here.file, here.line)]
    if found and (last := found[-1][1]) and last.is_root:
        shown = [step for step in steps[:-1] if step.mechanism and step in elsewhere] + steps[-1:]
    else:
        shown = [step for step in steps if step.mechanism][:1] + elsewhere[:1]
        shown += elsewhere[-1:] if found and found[-1][0].value == 0 else []
    by_line: dict[tuple[str, int], Related] = {}
    for related in sorted(shown, key=steps.index):
        if related.mechanism or (related.file, related.line) not in by_line:
            by_line[related.file, related.line] = related
    return tuple(by_line.values())[-MAX_SHOWN:]


def _related(step: Step, text: str, mechanism: str | None) -> Related | None:
    place = place_of(step.call.site)
    if place is None:
        return None
    text = text if step.call.site.node is None else f"in its derivative, {text}"
    if step.call.site.home.code and (library := library_of(step.call.site)):
        text += f" ({os.path.basename(library.file)}:{library.line})"
    return Related(**place.span(), role="made-the-operand", text=text, mechanism=mechanism)
