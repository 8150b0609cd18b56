"""The chain of calls that made an operand element, and the lines of it that a report shows."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from whynan.diagnosis.upstream.elements import OperandElement, ResultElement, operand_elements, producer
from whynan.diagnosis.upstream.mechanisms import Mechanism, describe_result, mechanism_of
from whynan.diagnosis.wording import number
from whynan.graph.evidence import Evidence
from whynan.graph.sites import Site, library_of, place_of
from whynan.results.finding import Related
from whynan.values import CHECKED, storage_id

MAX_CHAIN = 32
MAX_SHOWN = 3
MIN_LOOP_PASSES = 3
_ORDINARY = math.log(20)
"""A factor closer to 1 than this, on a log scale, does not explain an extreme product."""
_HUGE = 1e3
"""A value above this is huge, and one below its reciprocal is tiny."""
_UNCHANGED = 1e-3
"""An op that changes a value by less than this fraction is not worth a line."""

_Link = tuple[ResultElement, Mechanism | None]


@dataclass(frozen=True)
class Precursors:
    """What set up a failure."""

    related: tuple[Related, ...] = ()
    lost_precision: bool = False
    unwritten: Site | None = None
    """Where the operand was allocated, if it turns out to be garbage."""


def chain_behind(
    evidence: Evidence, element: OperandElement | None, *, look_ahead: bool = True
) -> Iterator[ResultElement]:
    """Yield the calls that made an element, nearest first, each time by way of the operand that decided it.

    With `look_ahead`, a tie between operands is settled by following each of them.
    """
    value = element.value if element else None
    for _ in range(MAX_CHAIN):
        if element is None or value is None or (made := producer(evidence, element)) is None:
            return
        call, output, index = made
        if output.dtype not in CHECKED:  # integers can wrap around, but what made them is not followed
            is_integer = call.op.pointwise and not (output.is_floating_point() or output.dtype == torch.bool)
            operands = operand_elements(evidence, call, index) if is_integer else []
            yield ResultElement(
                call, index, output.dtype if is_integer else evidence.result.dtype, value, operands
            )
            return
        result = ResultElement(call, index, output.dtype, value, operand_elements(evidence, call, index))
        yield result
        element = _deciding_operand(evidence, result, look_ahead)
        if element is not None and not call.only_moves:  # a moved value is known even if its source is lost
            value = element.value


def _deciding_operand(evidence: Evidence, result: ResultElement, look_ahead: bool) -> OperandElement | None:
    """Return the tensor operand that explains a result, or None if none stands out.

    In a sum that is the largest term. Otherwise it is an extreme operand, or else the one that gave the
    result its minus sign, or else one that came through unchanged. Of several unchanged ones, as in
    `probability * mask` at 1 * 1, it is the one whose own chain lost precision.
    """
    op = result.call.op
    tensors = [operand for operand in result.operands if operand.tensor is not None]
    if len(tensors) <= 1:
        return next(iter(tensors), None)
    if op.pointwise and op.spec.sums and not op.spec.multiplies:
        largest = max(tensors, key=lambda operand: abs(operand.value or 0))
        is_outweighed = not result.operand_values and 2 * abs(largest.value or 0) < abs(result.value)
        return None if is_outweighed else largest  # by a term that is lost
    unchanged = [operand for operand in tensors if operand.value == result.value]
    if op.spec.clamps:
        return next(iter(unchanged), None)
    extreme = max(tensors, key=lambda operand: operand.extremity)
    if extreme.extremity > _ORDINARY:
        return extreme
    negative = [operand for operand in tensors if isinstance(operand.value, float) and operand.value < 0]
    if len(negative) == 1 and result.value.real < 0:
        return negative[0]
    if len(unchanged) > 1 and look_ahead:
        return next((operand for operand in unchanged if _lost_precision(evidence, operand)), None)
    return unchanged[0] if len(unchanged) == 1 else None


def _lost_precision(evidence: Evidence, element: OperandElement) -> bool:
    mechanisms = map(mechanism_of, chain_behind(evidence, element, look_ahead=False))
    return any(mechanism and mechanism.is_precision for mechanism in mechanisms)


def find_precursors(
    evidence: Evidence, bad_operand: OperandElement | None, origin: Site, at_an_edge: bool
) -> Precursors:
    """Return the lines that gave `bad_operand` its value.

    `at_an_edge` says that the operand failed by its exact value, and not by being huge. If it did not,
    saturation, clamps and the like had no part in the failure, and only tiny values have mechanisms.
    """
    chain: list[_Link] = []
    for result in chain_behind(evidence, bad_operand):
        mechanism = mechanism_of(result) if at_an_edge or abs(result.value) < 1 / _HUGE else None
        chain.append((result, mechanism))
        if mechanism and mechanism.is_root:
            break
    if growth := _growth([result for result, _ in chain]):
        return Precursors((growth,))
    end = _deciding_operand(evidence, chain[-1][0], look_ahead=False) if chain else bad_operand
    unwritten = evidence.unwritten.get(storage_id(end.tensor)) if end and end.tensor is not None else None
    if not at_an_edge:  # a huge value is explained by this step's ops, not by the last update of a weight
        chain = list(itertools.takewhile(lambda link: link[0].call.site.step == origin.step, chain))
    lost_precision = any(mechanism.is_precision for _, mechanism in chain if mechanism)
    return Precursors(_worth_showing(chain, origin), lost_precision, unwritten)


def _growth(chain: list[ResultElement]) -> Related | None:
    """Return the nearest expression that ran in a loop, gave more with each pass, and ended huge."""
    by_expression: dict[object, list[ResultElement]] = {}
    for result in chain:
        by_expression.setdefault(result.call.site.key, []).append(result)
    for passes in by_expression.values():
        sizes = [abs(result.value) for result in passes]
        grew = all(later > earlier > 0 for later, earlier in itertools.pairwise(sizes))
        if len(sizes) >= MIN_LOOP_PASSES and grew and sizes[0] > _HUGE:
            rate = (sizes[0] / sizes[-1]) ** (1 / (len(sizes) - 1))
            return _precursor_at(
                passes[0], f"a loop: the value grew {number(rate)} times with each pass", "growth"
            )
    return None


def _worth_showing(chain: list[_Link], origin: Site) -> tuple[Related, ...]:
    """Return the root mechanism and those on the way to it, at most one per line.

    Without a root, return the nearest mechanism, the nearest other line, and the line where a zero began.
    """
    if not chain:
        return ()
    candidates = [
        _precursor_at(result, mechanism.text, mechanism.name)
        if mechanism
        else _precursor_at(result, describe_result(result), None)
        for result, mechanism in chain
        if mechanism or not _only_passes_on(result)
    ]
    lines, here = [line for line in candidates if line], place_of(origin)
    elsewhere = [line for line in lines if not here or (line.file, line.line) != (here.file, here.line)]
    last, last_mechanism = chain[-1]
    if last_mechanism and last_mechanism.is_root:
        shown = [line for line in lines[:-1] if line.mechanism and line in elsewhere] + lines[-1:]
    else:
        shown = [line for line in lines if line.mechanism][:1] + elsewhere[:1]
        if last.value == 0:
            shown += elsewhere[-1:]
    by_line: dict[tuple[str, int], Related] = {}
    for related in sorted(shown, key=lines.index):
        if related.mechanism or (related.file, related.line) not in by_line:
            by_line[related.file, related.line] = related
    return tuple(by_line.values())[-MAX_SHOWN:]


def _only_passes_on(result: ResultElement) -> bool:
    """Return whether the value came through as it was, as through `cat`, a cast or a ReLU.

    Arithmetic that gives 0 from 0 does not count: it is often the line that the user will recognize.
    """
    op = result.call.op
    if op.moves:
        return bool(result.operands)
    before = result.operands[0].value if op.pointwise and result.operands else None
    if before is None or (result.value == 0 and not op.spec.casts):
        return False
    return abs(before - result.value) <= _UNCHANGED * abs(result.value)


def _precursor_at(result: ResultElement, text: str, mechanism: str | None) -> Related | None:
    site = result.call.site
    place = place_of(site)
    if place is None:
        return None
    text = text if site.node is None else f"in its derivative, {text}"
    if site.home.code and (library := library_of(site)):
        text += f" ({os.path.basename(library.file)}:{library.line})"
    return Related(**place.span(), role="made-the-operand", text=text, mechanism=mechanism)
