"""`FailingOp`, which each rule is given, and `Diagnosis`, which it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from whynan.diagnosis import precision, wording
from whynan.diagnosis.upstream.elements import OperandElement, operand_elements
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.ops.spec import OpSpec
from whynan.results.finding import BadValue, Cause, Subject
from whynan.tracing.origins import Origin
from whynan.values import Index, worst_value

OPERANDS_LOST = "Its operands were overwritten, or did not fit the evidence budget."
_EXTREME_NUMBER = math.log(1e6)
"""A Python number can be the bad operand only this far from 1, on a log scale."""


@dataclass(frozen=True)
class Diagnosis:
    """Why an op made a bad value."""

    cause: Cause | None
    headline: str
    explanation: str
    advice: str
    bad_operand: OperandElement | None = None
    """The operand element to follow back for precursors."""


@dataclass(frozen=True)
class FailingOp:
    """One call, and one bad element of its result.

    The values of its tensor operands may be lost. Their shapes and dtypes, its Python arguments and the bad
    element itself never are. A pointwise call may have been cut down to that element, at index ().
    """

    origin: Origin
    evidence: Evidence
    call: Call
    index: Index
    recent: Sequence[Call] = ()
    """The calls on the tape, even later ones."""
    holder_of: Callable[[Tensor], Subject | None] = lambda tensor: None

    @property
    def spec(self) -> OpSpec:
        return self.call.op.spec

    @cached_property
    def op(self) -> str:
        """The op as the subject of a sentence."""
        return wording.op_phrase(self.call.site)

    @property
    def dtype(self) -> torch.dtype:
        return self.evidence.result.dtype

    @cached_property
    def value(self) -> BadValue:
        """The bad element."""
        return worst_value(self.evidence.result)

    @cached_property
    def operands(self) -> list[OperandElement]:
        """The operand elements that decide this element."""
        return operand_elements(self.evidence, self.call, self.index)

    @cached_property
    def names(self) -> dict[str, wording.OperandName]:
        """What to call each argument. A weight or a buffer has its name, if no expression is quoted."""
        names = wording.operand_names(self.call)
        for argument, value in self.call.operands() if self.call.op.pointwise else ():
            if (
                isinstance(value, Tensor)
                and not names[argument].is_quoted
                and (held := self.holder_of(value))
            ):
                names[argument] = wording.OperandName(held.state or held.name, is_quoted=True)
        return names

    @cached_property
    def recorded(self) -> Call | None:
        """The call with the operands that it read, or None if any is lost."""
        return self.evidence.as_recorded(self.call)

    @cached_property
    def float64_avoids(self) -> bool | None:
        return precision.float64_avoids(self.evidence, self.index)

    def operand(self, argument: str) -> OperandElement | None:
        """Return the element of an argument that decides this element."""
        return next((operand for operand in self.operands if operand.argument == argument), None)

    @property
    def critical(self) -> OperandElement | None:
        """The element of the argument that the row's domain and poles are about."""
        return self.operand(self.spec.critical.name)

    def tensor(self, *arguments: str) -> Tensor | None:
        """Return the first of these arguments that is a tensor, as the op read it, or None if it is lost."""
        given = (self.call.get(argument) for argument in arguments)
        tensors = (value[0] if isinstance(value, list | tuple) else value for value in given)
        tensor = next((value for value in tensors if isinstance(value, Tensor)), None)
        return None if tensor is None else self.evidence.intact(self.call, tensor)

    def on_one_element(self, critical: float | None = None) -> Call | None:
        """Return a pointwise call on this element's operands alone, or None if one of them is lost.

        With `critical`, the critical argument has that value in place of its own.
        """
        replaced = {} if critical is None else {self.spec.critical.name: critical}
        values = {operand.argument: operand.value for operand in self.operands} | replaced
        read = [name for name, value in self.call.operands() if isinstance(value, Tensor)]
        if not self.call.op.pointwise or not self.call.repeatable or None in map(values.get, read):
            return None

        def scalar(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            dtype = self.dtype if name in replaced else value.dtype
            return torch.tensor(values.get(name, 0), dtype=dtype, device="cpu")

        return self.call.substituted(scalar)

    def most_extreme(self) -> OperandElement | None:
        """Return the operand element that is furthest from 1, on a log scale."""
        return max(self._candidates(), key=lambda operand: operand.extremity, default=None)

    def largest(self) -> OperandElement | None:
        """Return the operand element of the largest magnitude."""
        return max(self._candidates(), key=lambda operand: abs(operand.value or 0), default=None)

    def _candidates(self) -> list[OperandElement]:
        return [o for o in self.operands if o.tensor is not None or _EXTREME_NUMBER < o.extremity < math.inf]
