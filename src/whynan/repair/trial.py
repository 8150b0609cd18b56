"""Trying an edit on the recorded operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from whynan.torch_internals.clean_thread import derivatives

Computation = Callable[..., Tensor]
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
TOLERANCE = 1e-4
"""How far a healthy element may move: this fraction of its own magnitude plus the typical one."""
ROUNDING = 1e-12
"""The error of an unstable formula such as log(1 + x) even in float64."""
UNFIT = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError)
"""What an edit raises when it does not suit the operands."""


@final
@dataclass(frozen=True)
class TrialResult:
    """An edit that passed."""

    value: Tensor
    failed: Tensor
    """Which elements of the value were bad, or had a bad gradient, without the edit."""
    text: str

    @property
    def largest_mended(self) -> float:
        return largest(self.value[self.failed])

    @property
    def is_huge(self) -> bool:
        """Whether the mended elements dwarf the healthy ones."""
        return self.largest_mended > 1e3 * max(largest(self.value[~self.failed]), 1)


@dataclass(frozen=True)
class Trial:
    gradient: Tensor | None = None
    """What came into the derivative. Ones serve where it was not recorded."""
    order: int = 1

    def compare(
        self,
        before: Computation,
        after: Computation,
        operands: Sequence[Any],
        *,
        may_move: Tensor | None = None,
        in_float64: bool = False,
        must_fail: bool = True,
        tolerance: float | None = None,
    ) -> TrialResult | None:
        """Pass `after` if it and its derivatives are finite and it agrees with `before` where healthy.

        A trial in which `before` does not fail proves nothing. With `in_float64`, agreement is with `before`
        in float64, for an edit that is the more accurate of the two.
        """
        try:
            old, old_gradients = self._run(before, operands)
            new, new_gradients = self._run(after, operands)
            exact = before(*map(_double, operands)) if in_float64 else old
        except UNFIT:
            return None
        if (
            (must_fail and _finite(old, *old_gradients))
            or not _finite(new, *new_gradients)
            or new.shape != old.shape
        ):
            return None
        failed = ~old.isfinite()
        for gradient in old_gradients:
            if gradient.shape == old.shape:
                failed = failed | ~gradient.isfinite()
        tolerance = tolerance or TOLERANCES.get(old.dtype, TOLERANCE)
        moved = _moved(exact, new, ~failed, tolerance, ROUNDING if in_float64 else 0.0)
        if (moved if may_move is None else moved & ~may_move).any():
            return None
        derivatives_too = " and gradient" if self.order <= 1 else f" and first {self.order} derivatives"
        text = f"Tried on the recorded operands: finite value{derivatives_too if new_gradients else ''}"
        if kept := int((~failed & ~moved).sum()):
            verdict = "as before in float64" if in_float64 else "unchanged"
            text += f", {count(kept, 'healthy element')} {verdict} (tolerance {tolerance:g})"
        if near := int(moved.sum()):
            text += f"; {near:,} near the boundary changed"
        return TrialResult(new, failed, text + ".")

    def _run(self, computation: Computation, operands: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
        copies = [each.clone().requires_grad_() if is_float(each) else each for each in operands]
        value = computation(*copies)
        gradient = self.gradient
        if gradient is not None:
            usable = gradient.shape == value.shape and _finite(gradient)
            gradient = gradient.to(value.dtype) if usable else None
        try:
            return value.detach(), derivatives(value, list(filter(is_float, copies)), gradient, self.order)
        except NotImplementedError:  # the op has no derivative
            return value.detach(), []


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude, or 0 if there is none."""
    finite = tensor[tensor.isfinite()]
    return float(finite.abs().max()) if finite.numel() else 0.0


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _finite(*tensors: Tensor) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


def _double(value: Any) -> Any:
    return value.double() if is_float(value) and not value.is_complex() else value


def _moved(old: Tensor, new: Tensor, healthy: Tensor, tolerance: float, floor: float) -> Tensor:
    if not healthy.any():
        return healthy
    common = torch.promote_types(torch.promote_types(old.dtype, new.dtype), torch.float32)
    old, new = old.to(common), new.to(common)
    typical = old[healthy].abs().median()
    return healthy & ~((new - old).abs() <= tolerance * (old.abs() + typical) + floor)
