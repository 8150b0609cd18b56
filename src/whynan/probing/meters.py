"""The dispatch modes under which a probe calls the function: one measures hazards, and one finds faults."""

from __future__ import annotations

import cmath
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from whynan import faults
from whynan.frames import UserCode
from whynan.graph.calls import Call, leaves
from whynan.graph.sites import Site
from whynan.graph.transforms import widest
from whynan.ops.traits import Op, op_for
from whynan.probing.hazards import Hazard, HazardKind, hazards_of, may_have_hazards
from whynan.probing.outside_tensors import OutsideTensors
from whynan.probing.space import Point
from whynan.torch_internals.autograd import current_node, next_node_number, node_number
from whynan.torch_internals.dispatch import ThreadMode, has_wrapper, restore_lazy_keys
from whynan.torch_internals.redispatch import numbers_as_tensors
from whynan.torch_internals.tensors import is_strided
from whynan.values import all_finite, floats, has_nan

MAX_READINGS = 64
"""For one hazard in one call. In a longer loop, the first turns and the last are measured."""


class OutOfTime(BaseException):
    """It is no `Exception`, so that the probed function does not catch it."""


class Spot(NamedTuple):
    """An op in the source, whichever call runs it."""

    site: Site
    innermost: tuple[int, int]
    """The line and the offset in the innermost frame, which may be torch's."""


HazardKey = tuple[Spot, HazardKind]


class Meter(ThreadMode):
    """Runs each op as it is, and tells `outside`. It ends a call that passes the deadline, as a loop can."""

    def __init__(self, user_code: UserCode, outside: OutsideTensors, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._user_code, self._outside, self._deadline = user_code, outside, deadline
        self.follows_backward, self.ops = False, 0

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and has_wrapper(types):
            return NotImplemented
        if time.monotonic() > self._deadline:
            raise OutOfTime
        restore_lazy_keys()
        self.ops += 1
        op, kwargs = op_for(func), kwargs or {}
        self._outside.before(op, args, kwargs)
        result = self.run(op, args, kwargs)
        self._outside.after(op, result)
        return result

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return op.func(*args, **kwargs)
        except faults.ours(RuntimeError, TypeError):
            if (tensors := numbers_as_tensors(op.func, args)) is None:
                raise
        return op.func(*tensors, **kwargs)

    def spot(self, op: Op) -> Spot:
        """Return where the op is that `run` has been given."""
        frame: FrameType | None = sys._getframe(2).f_back
        code, offset, library, direct, _ = self._user_code.locate(frame)
        innermost = (frame.f_lineno, frame.f_lasti) if frame else (0, 0)
        return Spot(Site(op, code, offset, library, direct, None, 0, 0, None), innermost)


class HazardReading(NamedTuple):
    """One run of a risky op."""

    values: list[Any]
    """What its hazard reads, in float64 on the CPU."""
    sources: list[Any]
    """For each of those, the tensor or the gradient edge that leads back to the inputs, or None."""


class HazardMeter(Meter):
    def __init__(
        self,
        user_code: UserCode,
        outside: OutsideTensors,
        deadline: float,
        wants: Callable[[HazardKey], bool],
    ) -> None:
        super().__init__(user_code, outside, deadline)
        self._wants = wants
        self.hazards: dict[HazardKey, Hazard] = {}
        self._readings: dict[HazardKey, list[HazardReading]] = defaultdict(list)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not may_have_hazards(op):
            return super().run(op, args, kwargs)
        spot = self.spot(op)
        call, of_results = Call(spot.site, args, kwargs, None), []
        for hazard in hazards_of(call):
            if not self._wants(key := (spot, hazard.kind)):
                continue
            if isinstance(hazard.reads[0], int):
                of_results.append((key, hazard, hazard.reads[0]))
            else:  # The op may overwrite its operand, so that is read first.
                operands = [call.get(str(name)) for name in hazard.reads]
                self._add(key, hazard, operands, [_edge(each) for each in operands])
        result = super().run(op, args, kwargs)
        for key, hazard, position in of_results:
            output = list(leaves(result))[position]  # Autograd gives it a node after this handler returns.
            self._add(key, hazard, [output], [output])
        return result

    def _add(self, key: HazardKey, hazard: Hazard, values: list[Any], sources: list[Any]) -> None:
        if isinstance(values[0], Tensor) and all(map(_is_readable, values)):
            self.hazards.setdefault(key, hazard)
            readings = self._readings[key]
            del readings[MAX_READINGS // 2 : -MAX_READINGS // 2]
            readings.append(HazardReading([_widened(each) for each in values], sources))

    def distances(self, key: HazardKey) -> Point:
        """Return the distance of each element of each run of an op. It is inf where there is none."""
        parts = [self._distances(key, each).numpy().ravel() for each in self._readings.get(key, ())]
        distances = np.concatenate([np.empty(0), *parts])
        return np.where(np.isnan(distances), math.inf, distances)

    def _distances(self, key: HazardKey, reading: HazardReading) -> Tensor:
        try:
            return self.hazards[key].distances(*reading.values)
        except faults.ours(RuntimeError):  # The matrix is not finite.
            return torch.empty(0, device="cpu")

    def seeds(self, key: HazardKey, elements: Any) -> list[tuple[Any, Tensor]]:
        """Return the sources of some of `distances`, each with the gradient of their mean by it."""
        seeds, first = [], 0
        for values, sources in self._readings[key]:
            variables = [each.detach().requires_grad_() if torch.is_tensor(each) else each for each in values]
            distances = self._distances(key, HazardReading(variables, sources)).reshape(-1)
            own = elements[(first <= elements) & (elements < first + len(distances))] - first
            live = [pair for pair in zip(sources, variables, strict=True) if _leads_back(pair[0])]
            if len(own) and live:
                share = distances[torch.from_numpy(own)].sum() / len(elements)
                gradients = torch.autograd.grad(share, [variable for _, variable in live])
                seeds += [
                    (source, each.nan_to_num()) for (source, _), each in zip(live, gradients, strict=True)
                ]
            first += len(distances)
        return seeds


def _is_readable(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    return is_strided(value)


def _widened(value: Any) -> Any:
    return value.detach().cpu().to(widest(value.dtype), copy=True) if isinstance(value, Tensor) else value


def _edge(operand: Any) -> Any:
    """Return an operand's place in the autograd graph now, before any in-place op can move it."""
    if isinstance(operand, Tensor) and operand.grad_fn is not None:
        return GradientEdge(operand.grad_fn, operand.output_nr)
    return operand


def _leads_back(source: Any) -> bool:
    return isinstance(source, GradientEdge) or (isinstance(source, Tensor) and source.requires_grad)


class FaultMeter(Meter):
    """Notes which ops make bad values. That tells one failure from another, far faster than the tracer."""

    def __init__(self, user_code: UserCode, outside: OutsideTensors, deadline: float) -> None:
        super().__init__(user_code, outside, deadline)
        self.follows_backward = True
        self.from_finite: dict[Spot, None] = {}
        """The ops that made a NaN or an Inf from finite operands, in order."""
        self.from_infinite: dict[Spot, None] = {}
        """Those that made a NaN from an Inf."""
        self._by_node: dict[int, Spot] = {}

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (node := current_node()) is not None:
            spot = self._by_node.get(node_number(node))
        else:
            self._by_node.setdefault(next_node_number() - 1, spot := self.spot(op))
        if spot is None or op.is_view or op.moves or op.spec.allocates or op.spec.brings_in:
            return super().run(op, args, kwargs)
        call = Call(spot.site, args, kwargs, None)
        before = _badness(value for _, value in call.operands())
        result = super().run(op, args, kwargs)
        if _badness(call._replace(result=result).outputs()) > before:
            (self.from_infinite if before else self.from_finite)[spot] = None
        return result


def _badness(values: Iterable[Any]) -> int:
    """Return 2 if any of the tensors and numbers is NaN, or else 1 if any is infinite."""
    worst = 0
    for value in values:
        if not isinstance(value, Tensor):
            worst = max(worst, 2 if cmath.isnan(value) else cmath.isinf(value))
        elif (tensor := floats(value)) is not None and not all_finite([tensor]):
            worst = max(worst, 1 + has_nan(tensor.data))
    return worst
