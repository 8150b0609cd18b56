"""Calling the probed function once, and judging its output and its gradients."""

from __future__ import annotations

import contextlib
import dis
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from whynan import faults
from whynan.batches import arrays_in, parts_of
from whynan.frames import HIDDEN, OURS, UserCode
from whynan.probing.meters import Meter
from whynan.probing.space import BuiltInputs, InputSpace, Point
from whynan.probing.state import LazyModuleError, StartingState
from whynan.results.finding import Place
from whynan.torch_internals.autograd import sources_since
from whynan.torch_internals.devices import is_device_assert
from whynan.values import all_finite


class CallOutcome(enum.Enum):
    FINITE = enum.auto()
    FAILED = enum.auto()
    """The output or a gradient is NaN or Inf, or torch could not factorize a matrix."""
    REFUSED = enum.auto()
    """The function raised an exception of its own."""
    SUSPECT = enum.auto()
    """Torch or an `assert` raised one. That is a failure only if a NaN or Inf provoked it."""


@dataclass(frozen=True)
class Attempt:
    outcome: CallOutcome
    inputs: BuiltInputs
    outputs: tuple[Tensor, ...] = ()
    gradients: int = 0
    """How many were checked."""
    error: Exception | None = None


@dataclass(frozen=True)
class ProbedFunction:
    function: Callable[..., Any]
    name: str
    space: InputSpace
    state: StartingState
    user_code: UserCode
    called_at: Place
    """Where `probe` was called."""

    def call(self, point: Point, meter: Meter | None = None, *, for_descent: bool = False) -> Attempt:
        """Call the function from the starting state. With no `meter`, the call is a plain one."""
        self.state.reset()
        attempt = Attempt(CallOutcome.FAILED, self.space.build(point, for_descent=for_descent))
        self.state.outside.begin_call(attempt.inputs.named.values())
        try:
            with _under(meter):
                returned = self.function(*attempt.inputs.arguments)
            attempt = replace(attempt, outputs=tuple(outputs_in(returned)))
            if not all_finite(attempt.outputs):
                return attempt
            with _under(meter if meter and meter.follows_backward else None):
                gradients = gradients_of(attempt.outputs, attempt.inputs)
        except faults.ours(Exception) as error:
            if isinstance(error, LazyModuleError | torch.OutOfMemoryError) or is_device_assert(error):
                raise
            return replace(attempt, outcome=self._judge(error), error=error)
        outcome = CallOutcome.FINITE if all_finite(gradients) else CallOutcome.FAILED
        return replace(attempt, outcome=outcome, gradients=sum(each is not None for each in gradients))

    def _judge(self, error: Exception) -> CallOutcome:
        entry = error.__traceback__
        assert entry is not None
        while entry.tb_next:
            entry = entry.tb_next
        is_explicit = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
        is_own = is_explicit and self.user_code.kind(entry.tb_frame) not in (HIDDEN, OURS)
        if is_own and not isinstance(error, AssertionError):
            return CallOutcome.REFUSED
        is_a_matrix = isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
        return CallOutcome.FAILED if is_a_matrix else CallOutcome.SUSPECT


def outputs_in(returned: Any) -> list[Tensor]:
    """Return the tensors in what the function returned. Python's and NumPy's floats count too."""
    arrays = [each for _, each in arrays_in(returned, exhaustive=True)]
    numbers = [*_floats_in(returned), *(each for each in arrays if not isinstance(each, Tensor))]
    tensors = [each for each in arrays if isinstance(each, Tensor)]
    return tensors + [
        torch.from_numpy(np.array(each)) for each in numbers if np.asarray(each).dtype.kind == "f"
    ]


def _floats_in(value: Any) -> Iterator[Any]:
    if isinstance(value, float | np.floating):
        yield value
    elif isinstance(value, list | tuple | dict):
        for _, part in parts_of(value):
            yield from _floats_in(part)


def gradients_of(outputs: tuple[Tensor, ...], inputs: BuiltInputs) -> tuple[Tensor | None, ...]:
    """Return the gradient of the outputs' sum by each leaf that requires one. No `.grad` is written.

    A tensor that the function closes over counts as a leaf. The graph is kept for a descent.
    """
    roots = [each for each in outputs if each.requires_grad and each.grad_fn is not None]
    wanted = [leaf for leaf in sources_since(roots, inputs.first_node) if id(leaf) not in inputs.unwanted]
    if not wanted:
        return ()
    seeds = [torch.ones_like(each) for each in roots]
    return torch.autograd.grad(roots, wanted, seeds, retain_graph=True, allow_unused=True)


@contextlib.contextmanager
def _under(meter: Meter | None) -> Iterator[None]:
    try:
        if meter:
            meter.push()
        yield
    finally:
        if meter:
            meter.remove()
