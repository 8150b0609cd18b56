"""What a rule is shown, and what it answers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from whynan.diagnosis import points, precision, wording
from whynan.diagnosis.points import Point
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.results.finding import Cause
from whynan.tracing.origins import Origin
from whynan.values import Index

_WILD = math.log(1e6)
"""A Python number counts as a bad_operand only this far from 1."""


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None
    headline: str
    explanation: str
    advice: str
    bad_operand: Point | None = None
    """The operand element to follow back for precursors."""


@dataclass(frozen=True)
class FailingOp:
    """One call, and one element of its result."""

    origin: Origin
    evidence: Evidence
    call: Call
    index: Index

    @property
    def kernel(self) -> str:
        return self.call.op.name

    @cached_property
    def op(self) -> str:
        """The op as the subject of a sentence."""
        return wording.op_phrase(self.call.site)

    @property
    def dtype(self) -> torch.dtype:
        return self.evidence.result.dtype

    @cached_property
    def operands(self) -> list[Point]:
        """The operand elements that decide this element."""
        return points.makers(self.evidence, self.call, self.index)

    @cached_property
    def names(self) -> dict[str, str]:
        return wording.operand_names(self.call)

    @cached_property
    def recorded(self) -> Call | None:
        return self.evidence.as_recorded(self.call)

    @cached_property
    def float64_avoids(self) -> bool | None:
        return precision.float64_avoids(self.evidence, self.index)

    def operand(self, argument: str) -> Point | None:
        return next((operand for operand in self.operands if operand.argument == argument), None)

    def tensor(self, *arguments: str) -> Tensor | None:
        """The first of these arguments that is a tensor, as the op read it."""
        given = (self.call.get(argument) for argument in arguments)
        tensors = (value[0] if isinstance(value, list | tuple) else value for value in given)
        tensor = next((value for value in tensors if isinstance(value, Tensor)), None)
        return None if tensor is None else self.evidence.intact(self.call, tensor)

    def most_extreme(self) -> Point | None:
        return max(self._suspects(), key=lambda operand: operand.extremity, default=None)

    def largest(self) -> Point | None:
        return max(self._suspects(), key=lambda operand: abs(operand.value or 0), default=None)

    def _suspects(self) -> list[Point]:
        return [o for o in self.operands if o.tensor is not None or _WILD < o.extremity < math.inf]
